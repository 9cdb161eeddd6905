"""No command destroys what it did not write, or leaves half a file under a whole one's name."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, job, process, refused, steps, train

from tunekit import UserError
from tunekit.publishing import publishing

RESUME = "resume_from_checkpoint=true"


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("from_0_1_0", [False, True])
def test_resuming_a_finished_run_keeps_what_the_user_put_into_its_results(model_of, from_0_1_0):
    train(model_of("qwen2"))
    before = Path("out/model/model.safetensors").read_bytes()
    Path("out/model/notes").mkdir()
    for name in ("model/notes/a.txt", "adapter/README.md", "model/generation_config.json", "model/my.gguf"):
        Path("out", name).write_text("mine")
    for manifest in Path("out").glob("*/.written.json") if from_0_1_0 else ():
        manifest.unlink()
    for length in (3, 4):
        train(model_of("qwen2"), RESUME, f"max_steps={length}")
    assert Path("out/model/notes/a.txt").read_text() == Path("out/adapter/README.md").read_text() == "mine"
    assert [files(each) for each in Path("out").glob("*.edited*")] == [
        {"generation_config.json": b"mine", "my.gguf": b"mine"}
    ]
    assert Path("out/model/model.safetensors").read_bytes() != before


@pytest.mark.parametrize("change", [["save_overwrite=true"], [RESUME, "save_adapter_weights_only=true"]])
def test_a_result_that_is_deleted_leaves_the_users_files(model_of, change):
    train(model_of("qwen2"))
    Path("out/model/notes.txt").write_text("mine")
    train(model_of("qwen2"), *change)
    assert files("out/model.edited1") == {"notes.txt": b"mine"}


def test_dumps_and_reports_replace_only_their_own_earlier_output(model_of, run_of):
    for command in (["check", *job(model_of("qwen2")), "--dump"], ["report", run_of("qwen2"), "--output"]):
        Path("thesis.txt").write_text("mine")
        assert "is not overwritten" in refused(*command, "thesis.txt")
        assert Path("thesis.txt").read_text() == "mine"
        for _ in range(2):
            assert cli(*command, f"{command[0]}.txt").exit_code == 0


def test_two_writers_of_one_folder_mix_nothing_and_lose_nothing():
    with pytest.raises(UserError, match=r"whole, in result\.new1"), publishing(Path("result")) as slow:  # noqa: PT012
        (slow / "weights").write_text("slow")
        with publishing(Path("result")) as fast:
            (fast / "weights").write_text("fast")
    assert (files("result"), files("result.new1")) == ({"weights": b"fast"}, {"weights": b"slow"})
    assert not list(Path().glob(".result*"))


def test_a_copy_of_a_run_without_its_metrics_resumes_in_the_copy(model_of):
    train(model_of("qwen2"))
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("metrics.jsonl"))
    original = files("out")
    assert cli("run", "lora_single_device", "--config", "copy/config.yaml", RESUME, "max_steps=3").exit_code == 0
    assert files("out") == original
    assert [step["step"] for step in steps("copy")] == [3]


def small_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def test_a_failed_write_leaves_no_cut_off_file():
    Path("mine.yaml").write_text("mine")
    for name in ("mine.yaml", "new.yaml"):
        assert "Cannot write" in process("cp", "qwen2_5_3b_lora", name, "--force", preexec_fn=small_disk).stderr
    assert files(".") == {"mine.yaml": b"mine"}


def test_a_killed_preparation_is_cleared_by_the_next(model_of):
    program = "from tunekit.publishing import *\nwith publishing(Path('.cache/tokens/v3-a')): os._exit(1)"
    subprocess.run([sys.executable, "-c", program])
    assert list(Path(".cache/tokens").glob(".*partial*"))
    assert cli("check", *job(model_of("qwen2"))).exit_code == 0
    assert not list(Path(".cache/tokens").glob(".*partial*"))


def test_a_flipped_byte_in_the_token_cache_changes_nothing(model_of):
    assert cli("check", *job(model_of("qwen2")), "--dump", "first.jsonl").exit_code == 0
    (path,) = Path(".cache/tokens").glob("*/examples.bin")
    data = bytearray(path.read_bytes())
    data[12] ^= 2
    path.write_bytes(data)
    assert cli("check", *job(model_of("qwen2")), "--dump", "second.jsonl").exit_code == 0
    assert Path("first.jsonl").read_text() == Path("second.jsonl").read_text()


def test_a_damaged_report_blocks_neither_chat_nor_a_new_report(model_of):
    train(model_of("qwen2"))
    Path("out/report.json").write_text(json.dumps({"format_version": 1})[:-3])
    assert cli("chat", "out", "--prompt", "hi", "--max-new-tokens", 1).exit_code == 0
    assert cli("run", *job(model_of("qwen2"), RESUME)).exit_code == 0
    assert cli("report", "out").exit_code == 0


def test_runs_that_start_together_take_different_numbers(model_of):
    Path("rival.py").write_text(
        "from pathlib import Path\nfrom helpers import train\nfrom tunekit.recipes import lora_single_device\n"
        "def build(cfg):\n"
        "    if not Path('runs').exists(): train(cfg.base_model, 'output_dir=${numbered:runs}', 'max_steps=1')\n"
        "    return lora_single_device.build(cfg)\n"
    )
    assert cli("run", "rival.py", *job(model_of("qwen2"), "output_dir=${numbered:runs}")[1:]).exit_code == 0
    assert (len(steps("runs/001")), len(steps("runs/002"))) == (1, 2)
