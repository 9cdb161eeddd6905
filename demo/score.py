"""Loads models in transformers and counts the unseen requests that each answers exactly.

python demo/score.py HuggingFaceTB/SmolLM2-135M-Instruct runs/smollm2_135m_lora/001/model
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def score(source: str) -> None:
    chats = [json.loads(line)["messages"] for line in Path(__file__).with_name("unseen.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    generated = model.generate(**prompts, max_new_tokens=40, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(generated, skip_special_tokens=True)
    exact = sum(answer == chat[-1]["content"] for answer, chat in zip(answers, chats, strict=True))
    print(f"{source}: {exact} of {len(chats)} unseen requests answered exactly")
    print(f"  {chats[0][0]['content']}\n  -> {answers[0]!r}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:]:
        score(name)
