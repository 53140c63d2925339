"""Where a checkpoint's files come from: a directory, or one commit on the Hub."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.serialization._base import parse_size_to_int
from transformers.utils import CONFIG_NAME
from transformers.utils.hub import cached_file, extract_commit_hash, list_repo_templates

HUB_OPTIONS: dict[str, Any] = {  # and their defaults
    **dict.fromkeys(("revision", "token", "cache_dir", "proxies")),
    **{"subfolder": "", "local_files_only": False, "force_download": False},
}
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "normalizer.json", "source.spm", "target.spm"),
)
TEMPLATES = "additional_chat_templates"


class Repository:
    def __init__(self, name: str | os.PathLike[str], trust_remote_code: bool = False, **hub: Any) -> None:
        """`hub` has any of `HUB_OPTIONS`, which mean what they do to transformers."""
        self.name, self.trust_remote_code = os.fspath(name), trust_remote_code
        self._given = HUB_OPTIONS | {key: value for key, value in hub.items() if value is not None}
        self.directory = Path(name, self._given["subfolder"]) if os.path.isdir(name) else None
        # No name on the Hub starts so, or is a file.
        if self.name.startswith((".", "/")) or os.path.exists(name):
            if self.directory is None or not self.directory.is_dir():
                raise FileNotFoundError(f"there is no directory {self.directory or name}")
            if self._given["revision"] not in (None, "main"):
                raise ValueError(f"{name} is a directory, and so has no revisions; leave out revision")

    @cached_property
    def hub(self) -> dict[str, Any]:
        """The options, with the revision pinned to a commit, since a branch may move during a download."""
        if self.directory:
            return self._given
        config = cached_file(self.name, CONFIG_NAME, **self._given)
        return self._given | {"revision": extract_commit_hash(config, None) or self._given["revision"]}

    def find(self, file: str) -> str | None:
        """The file's local path, after downloading it if need be."""
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self.name} names {file!r}, which is no file inside it; fetch it again")
        return cached_file(self.name, file, **self.hub, _raise_exceptions_for_missing_entries=False)

    def companions(self) -> dict[str, bytes]:
        """The tokenizer's and the processors' files, by their names."""
        if self.directory:
            templates = [path.stem for path in (self.directory / TEMPLATES).glob("*.jinja")]
        else:
            templates = list_repo_templates(self.name, local_files_only=False, revision=self.hub["revision"])
        files = (
            *TOKENIZER_FILES,
            *PROCESSOR_FILES,
            *(f"{TEMPLATES}/{name.removesuffix('.jinja')}.jinja" for name in templates),
        )
        return {file: Path(path).read_bytes() for file in files if (path := self.find(file))}


def check_one_commit(config: Any, files: Iterable[str]) -> None:
    """Refuses files of several commits, which transformers may download since it pins no revision."""
    commits = {extract_commit_hash(file, None) for file in files}
    if len({*commits, getattr(config, "_commit_hash", None)} - {None}) > 1:
        raise OSError(f"{config.name_or_path} changed during the download; load it again")


def size_in_bytes(size: int | str) -> int:
    """The bytes that a number, or text such as "2GB", stands for."""
    return parse_size_to_int(size) if isinstance(size, str) else size
