"""The command that makes token files for pretraining."""

import shlex

import click

from tunekit.disk import user_path, writing
from tunekit.errors import UserError
from tunekit.publishing import publishing, refuse_unless_free


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--tokenizer", "source", required=True, help="A hub id or a folder.")
@click.option("--output", required=True, metavar="DIR", help="A new folder.")
@click.option("--column", default="text", show_default=True, help="The column that holds a document.")
@click.option("--split", default="train", show_default=True, help="With a slice if you like, as in train[:99%].")
@click.option("--name", help="A hub dataset's configuration.")
@click.option("--sample-by", type=click.Choice(["line", "paragraph", "document"]), default="line", help="For .txt.")
@click.option("--eos-token-id", type=click.IntRange(0), help="Ends each document. By default, the tokenizer's.")
@click.option("--file-tokens", type=click.IntRange(1), default=1 << 30, show_default=True, help="Tokens in a file.")
def tokenize(
    data: tuple[str, ...],
    source: str,
    output: str,
    column: str,
    split: str,
    name: str | None,
    sample_by: str,
    eos_token_id: int | None,
    file_tokens: int,
) -> None:
    """Turn text into token files. DATA is files, folders or patterns, or one hub dataset."""
    from rich.progress import track

    from tunekit.data.datasets.token_writing import write_token_files
    from tunekit.data.sources import open_source
    from tunekit.data.tokens.tokenizer import chat_tokenizer
    from tunekit.terminal import error_console, printable

    refuse_unless_free(folder := user_path(output), "--output")
    tokenizer = chat_tokenizer(source, chat_template=False, eos_token_id=eos_token_id)
    where = (data[0], None) if len(data) == 1 else (None, list(data))
    rows = open_source(*where, split=split, name=name, sample_by=sample_by)  # type: ignore[arg-type]
    records = track(rows.records(), "Tokenising", console=error_console, disable=not error_console.is_terminal)
    with writing(folder), publishing(folder.resolve()) as partial:
        if not (written := write_token_files(records, column, tokenizer, partial, file_tokens)).tokens:
            raise UserError(f"The column '{column}' of {', '.join(data)} holds no text. Check --column and --split.")
    click.echo(f"Wrote {written.tokens:,} tokens of {written.documents:,} documents in {written.files:,} file(s).")
    if written.empty:
        click.echo(f"{written.empty:,} row(s) had no text, and were left out.")
    click.echo(printable(f"To train on them: {shlex.quote(f'dataset.paths={folder}')}"))
