"""The `webhook` exporter: a POST that says which model is current, signed as Standard Webhooks specifies."""

import base64
import binascii
import hmac
import time
from typing import Annotated, ClassVar

import msgspec
from pydantic import AfterValidator, PositiveFloat

from headrace.errors import HeadraceError, JobError
from headrace.plugin import Exporter, Release, Settings
from headrace.plugin.job_info import JobInfo
from headrace.settings.secrets import check_reference, read_secret
from headrace.store.hashing import digest
from headrace.strings.http import is_transient_status
from headrace.strings.references import REFERENCE
from headrace.strings.urls import redact, scheme

FORMAT = 1

_BASE64_PREFIX = "whsec_"


def _check_url(url: str) -> str:
    if scheme(url) not in ("http", "https") and not REFERENCE.match(url):
        raise ValueError("expected an address that begins with https:// or http://.")
    return url


class WebhookSettings(Settings):
    """The keys of a `webhook` export."""

    passing = ("secret", "timeout")

    url: Annotated[str, AfterValidator(_check_url)]
    """The address to POST to. A redirect is not followed."""
    secret: Annotated[str, AfterValidator(check_reference)]
    """The key to sign with, as `${env:NAME}` or `${secret:NAME}`."""
    timeout: PositiveFloat = 30
    """How many seconds to wait for the answer."""


class Webhook(Exporter):
    """Tells a serving system which model is current and where it is, in a signed POST."""

    Settings: ClassVar[type[WebhookSettings]] = WebhookSettings
    holds_model = False

    def check(self, job: JobInfo) -> None:
        self._read_key()

    def export(self, release: Release) -> str:
        import httpx

        data = {
            "job": release.job,
            "run": release.run,
            "model": release.location,
            "metrics": release.metrics,
            "exports": {name: exported.path for name, exported in release.exports.items()},
        }
        body = msgspec.json.encode(
            {"format": FORMAT, "type": "model.current", "timestamp": release.time, "data": data}
        )
        shown = redact(self.settings.url)
        try:
            # The answer's body is not read.
            with httpx.stream(
                "POST",
                self.settings.url,
                content=body,
                headers=self._sign(body),
                timeout=self.settings.timeout,
            ) as response:
                status = response.status_code
        except httpx.HTTPError as error:
            raise HeadraceError(f"{shown} does not answer: {str(error) or type(error).__name__}.") from None
        if not response.is_success:
            error_class = HeadraceError if is_transient_status(status) else JobError
            raise error_class(f"{shown} answers {status} {response.reason_phrase}.")
        return shown

    def _sign(self, body: bytes) -> dict[str, str]:
        """Return the headers. The id is the same when a message is sent again, and the time is new."""
        message_id, now = f"msg_{digest(body)}", str(int(time.time()))
        signature = hmac.digest(self._read_key(), f"{message_id}.{now}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }

    def _read_key(self) -> bytes:
        secret = read_secret(self.settings.secret, "secret").strip()
        if not secret.startswith(_BASE64_PREFIX):
            return secret.encode()
        try:
            encoded = secret.removeprefix(_BASE64_PREFIX).rstrip("=")
            return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except binascii.Error:
            raise JobError(f"secret: after {_BASE64_PREFIX}, it must be in Base64.") from None
