import gzip
import hashlib
import threading

import pytest

from headrace.errors import HeadraceError, JobError
from headrace.plugins.sources.downloads import Request, fetch
from headrace.plugins.sources.settings import FileSettings
from headrace.store import Store
from tests.http_server import Site
from tests.support import jsonl, sums

BODY = jsonl(sums(200)).encode()


@pytest.fixture
def get(tmp_path):
    return lambda url, timeout=5, **keys: fetch(
        [Request(url, **keys)], Store(tmp_path), FileSettings(timeout=timeout)
    )[0].path.read_bytes()


def test_a_404_page_is_an_error_that_is_not_retried(site, get):
    with pytest.raises(JobError, match=r"/gone\.jsonl: the server answered 404"):
        get(f"{site.url}/gone.jsonl")


def test_a_web_page_with_status_200_is_not_taken_for_data(site, project):
    assert (
        "is a web page" in project.job(sources=[site.add("/a.jsonl", "<!DOCTYPE html><p>Sign in")]).refusal()
    )


def test_a_short_body_is_resumed(site, get):
    site.faults = ["short", "short"]
    assert get(site.add("/a.jsonl", BODY)) == BODY
    assert site.statuses == [200, 206, 206]


@pytest.mark.parametrize("lacks", ["ranges", "etags"])
def test_a_short_body_is_fetched_again_where_it_cannot_be_resumed(site, get, lacks):
    setattr(site, lacks, False)
    site.faults = ["short"]
    assert get(site.add("/a.jsonl", BODY)) == BODY
    assert site.statuses == [200, 200]


def test_a_transfer_is_resumed_a_bounded_number_of_times(site, get, monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.downloads._MAX_RESUMES", 2)
    site.faults = ["short"] * 4
    with pytest.raises(HeadraceError, match=r"Cannot download .*: ClientPayloadError"):
        get(site.add("/a.jsonl", BODY))
    assert site.statuses == [200, 206, 206]


def test_a_later_run_resumes_only_the_same_file(site, get):
    url = site.add("/a.jsonl", BODY)
    for content, status in [(BODY, 206), (BODY[::-1], 200)]:
        site.add("/a.jsonl", BODY + b" " * status)
        site.faults = ["short", 503]
        with pytest.raises(HeadraceError, match="503") as caught:
            get(url)
        assert caught.value.retry
        site.add("/a.jsonl", content + b" " * status)
        assert get(url) == content + b" " * status
        assert site.statuses[-1] == status


def test_a_file_is_revalidated_and_a_change_is_seen(site, get):
    url = site.add("/a.jsonl", b"cat")
    assert [get(url), get(url)] == [b"cat", b"cat"]
    site.add("/a.jsonl", b"dog")
    assert get(url) == b"dog"
    assert site.statuses == [200, 304, 200]


def test_a_date_vouches_for_a_file_only_once_it_lies_in_the_past(site, get):
    site.etags = False
    for date, expected in [
        ("Fri, 01 Jan 2100 00:00:00 GMT", b"dog"),
        ("Wed, 01 Jan 2020 00:00:00 GMT", b"cat"),
    ]:
        site.headers = {"Last-Modified": date}
        get(site.add("/a.jsonl", b"cat"))
        assert get(site.add("/a.jsonl", b"dog")) == expected


def test_a_sha256_is_checked_and_then_spares_the_request(site, get):
    url = site.add("/a.jsonl", BODY)
    with pytest.raises(JobError, match="has the SHA-256"):
        get(url, sha256="0" * 64)
    for _ in range(2):
        assert get(url, sha256=hashlib.sha256(BODY).hexdigest()) == BODY
    assert len(site.log) == 2


def test_a_silent_server_times_out(site, get):
    released = threading.Event()
    site.faults = [released.wait]
    with pytest.raises(HeadraceError, match="Timeout"):
        get(site.add("/a.jsonl", BODY), timeout=0.2)
    released.set()


def test_a_query_string_is_sent_and_never_shown(site, project):
    url = site.add("/a.jsonl.gz", gzip.compress(BODY))
    project.job(sources=[f"{url}?token=secret&format=.csv"])
    assert project.inspect()[0]["record"] == f"{url}:1"
    with open(project.manifest()) as manifest:
        assert "secret" not in manifest.read()


def test_sources_download_at_the_same_time(site, project):
    both = threading.Barrier(2, timeout=20)
    site.faults = [both.wait, both.wait]
    project.job(sources=[site.add(f"/{n}.jsonl", jsonl(sums(2, 2 * n))) for n in range(2)])
    assert project.prepare()["records"]["kept"] == 4
    assert not both.broken


def test_a_file_does_not_change_under_its_reader(site, get, tmp_path):
    url = site.add("/a.jsonl", b"cat")
    (file,) = fetch([Request(url)], Store(tmp_path), FileSettings())
    assert get(site.add("/a.jsonl", b"dog")) == b"dog"
    assert file.path.read_bytes() == b"cat"


def test_a_url_and_its_redirect_are_sent_exactly(site, get):
    site.add("/a%2Fb%7E", BODY)
    site.redirects["/first"] = "/a%2Fb%7E?sig=a%2Fb%3D%2B&x=%7e"
    assert get(f"{site.url}/first?sig=c%2Fd&name=é x") == BODY
    assert site.targets == ["/first?sig=c%2Fd&name=%C3%A9%20x", site.redirects["/first"]]


def test_retry_after_is_obeyed_unless_it_is_too_long(site, get, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("headrace.plugins.sources.downloads.asyncio.sleep", sleep)
    site.faults, site.headers = [429, 503], {"Retry-After": "7"}
    assert (get(site.add("/a.jsonl", BODY)), waits) == (BODY, [7, 7])
    site.faults, site.headers = [429], {"Retry-After": "3600"}
    with pytest.raises(HeadraceError, match="wait 3,600 seconds") as caught:
        get(site.add("/b.jsonl", BODY))
    assert not caught.value.retry


def test_a_token_beats_a_netrc_entry_and_goes_to_no_other_server(site, get, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Site() as other:
        site.redirects["/a.jsonl"] = other.add("/a.jsonl", BODY)
        assert get(f"{site.url}/a.jsonl", headers={"authorization": "Bearer token"}) == BODY
    assert site.log[0][1].get_all("Authorization") == ["Bearer token"]
    assert other.log[0][1]["Authorization"].startswith("Basic ")


def test_a_401_mentions_the_token(site, get):
    site.faults = [401]
    with pytest.raises(JobError, match="HF_TOKEN"):
        get(site.add("/a.jsonl", BODY))
