"""Fetches a model's files from the Hugging Face Hub, only as they are needed."""

import re
from pathlib import Path
from typing import Any

from .base import Checkpoint, Request, first_line, need
from .files import SUFFIXES
from .models import from_model


def is_model_id(source: str) -> bool:
    has_suffix = source.lower().endswith((*SUFFIXES, ".txt", ".vec", ".gz"))
    return not has_suffix and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source))


def _status_of(error: Any) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _advice(errors: Any, error: Exception) -> str:
    log_in = "run `hf auth login` or set HF_TOKEN"
    status = _status_of(error)
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated: accept its terms on its page, and {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"the Hub has no such model that you may read ({status}): check the spelling or, "
            f"if it is private, {log_in}"
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            "the Hub cannot be reached and the model is not in the cache: check the connection "
            "and HF_HUB_OFFLINE, or give the model's folder"
        )
    return f"the download failed: {first_line(error)}"


class Hub:
    def __init__(self, model: str) -> None:
        reason = f"there is no file or folder {model}, so it is taken for a model id"
        self._hub = need("huggingface_hub", "hub", reason)
        self._errors = need("huggingface_hub.errors", "hub", reason)
        self._model = model
        self._commit: str | None = None  # of the first answer, so that a push cannot mix two
        self._has_answered = False
        self._unanswered: Exception | None = None

    def _refusal(self, error: Exception) -> ValueError:
        advice = _advice(self._errors, error)
        return ValueError(f"there is no file or folder {self._model}, and {advice}")

    def _fetch(self, name: str) -> Path | None:
        # Each try to reach a Hub that is down takes long, and the cache may be enough.
        is_down = bool(self._unanswered) and _status_of(self._unanswered) not in (403, 404)
        options = {"revision": self._commit, "local_files_only": is_down}
        try:
            path = Path(self._hub.hf_hub_download(self._model, name, **options))
        except self._errors.LocalEntryNotFoundError as error:
            self._note_failure(name, error, is_down)
            return None
        except self._errors.EntryNotFoundError as error:
            headers = getattr(getattr(error, "response", None), "headers", {})
            self._commit = self._commit or headers.get("X-Repo-Commit")
            self._has_answered |= bool(headers)
            return None
        except Exception as error:
            raise self._refusal(error) from None
        commits = (up.name for up in path.parents if up.parent.name == "snapshots")
        self._commit = self._commit or next(commits, None)
        return path

    def _note_failure(self, name: str, error: Exception, is_down: bool) -> None:
        """A file that could not be fetched is absent only if the cache is all that there is."""
        cause = self._unanswered if is_down and self._unanswered else error
        status = _status_of(cause)
        has_failed = status not in (403, 404) and (status or self._has_answered)
        # The cache also knows which files a commit lacks.
        known = self._hub.try_to_load_from_cache(self._model, name, revision=self._commit)
        if has_failed and known is None:
            raise ValueError(
                f"the Hub failed to give {name} of {self._model} ({status or 'no answer'}); "
                "try again"
            )
        self._unanswered = cause

    def checkpoint(self, request: Request) -> Checkpoint:
        if checkpoint := from_model(self._fetch, request):
            return checkpoint
        if self._unanswered:
            raise self._refusal(self._unanswered)
        raise ValueError(
            f"there is no file or folder {self._model}, and the Hub has no model.safetensors or "
            "pytorch_model.bin under that id: check the spelling, or download the file that has "
            "the weights and give it as SOURCE"
        )
