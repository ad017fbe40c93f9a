"""The `hub` exporter: a commit and a tag in a repository on the Hugging Face hub."""

from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import AfterValidator, Field

from headrace.errors import HeadraceError, JobError
from headrace.models.server import check_url
from headrace.plugin import Release
from headrace.plugin.job_info import JobInfo
from headrace.plugins.exporters.publishing import PublishingExporter, PublishSettings
from headrace.settings.secrets import check_reference, read_secret
from headrace.strings.http import is_transient_status

if TYPE_CHECKING:
    from huggingface_hub import HfApi

# A loader might prefer one of these, left by an earlier model, to the new files. Other files stay.
_STALE_MODEL_FILES = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*", "adapter_*"),
    *("adapter/*", "chat_template.jinja", "additional_chat_templates/*"),
)


class HubSettings(PublishSettings):
    """The keys of a `hub` export."""

    passing = ("token",)

    repo: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")]
    """The repository, as `OWNER/NAME`. It is created if it is missing."""
    private: bool = True
    """Whether the repository must be private. With `true`, nothing is sent to one that is public."""
    token: Annotated[str, AfterValidator(check_reference)] | None = None
    """A token that may write, as `${env:NAME}` or `${secret:NAME}`. Default: `HF_TOKEN`, or that of `hf auth
    login`."""
    endpoint: Annotated[str, AfterValidator(check_url)] | None = None
    """The address of another hub. Default: `HF_ENDPOINT`, or the public hub."""


class Hub(PublishingExporter):
    """Commits the model to a repository on the Hugging Face hub, and tags the commit with its run."""

    Settings: ClassVar[type[HubSettings]] = HubSettings

    def check(self, job: JobInfo) -> None:
        super().check(job)
        self._read_token()

    def export(self, release: Release) -> str:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import HfHubHTTPError

        api, repo = HfApi(self.settings.endpoint, self._read_token()), self.settings.repo
        tag = f"run-{release.run}" + f"-{self.settings.what}" * (self.settings.what != "model")
        try:
            api.create_repo(repo, private=self.settings.private, exist_ok=True)
            commit = self._commit(api, self.list_files(release), release)
            api.create_tag(repo, tag=tag, revision=commit, exist_ok=True)
        except HfHubHTTPError as error:
            status = error.response.status_code
            hint = " Check that the token may write to it." * (status in (401, 403))
            error_class = HeadraceError if is_transient_status(status) else JobError
            cause = error.server_message or error.response.reason_phrase
            raise error_class(f"the hub answers {status} for {repo}: {cause.rstrip('.')}.{hint}") from None
        return f"{api.endpoint}/{repo}/tree/{tag}"

    def _commit(self, api: "HfApi", files: dict[str, Path], release: Release) -> str:
        """Replace the repository's model in one commit, and return that commit's id."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        repo = self.settings.repo
        info = api.model_info(repo)
        if self.settings.private and not info.private:
            raise JobError(f"{repo} is public. Make it private, or set `private: false`.")
        present = [sibling.rfilename for sibling in info.siblings or ()]
        patterns = _STALE_MODEL_FILES if self.settings.what == "model" else ()
        stale = [name for name in present if name not in files and any(fnmatch(name, p) for p in patterns)]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in stale),
            *(CommitOperationAdd(name, file) for name, file in files.items()),
        ]
        return api.create_commit(repo, operations, commit_message=f"Publish the run {release.run}").oid

    def _read_token(self) -> str:
        from huggingface_hub import get_token

        token = read_secret(self.settings.token, "token") if self.settings.token else get_token()
        if not token:
            raise JobError("there is no token for the hub. Set HF_TOKEN, or give `token`.")
        return token.strip()
