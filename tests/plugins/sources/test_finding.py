import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pyarrow.parquet
import pytest

from headrace.plugins.sources import archives
from tests.support import jsonl, sums


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def tarred(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if content is None:
                info.type, info.linkname = tarfile.SYMTYPE, "elsewhere"
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO((content or "").encode()))
    return sink.getvalue()


def origins(project):
    return [sample["record"] for sample in project.inspect()]


def test_a_folder_gives_its_data_files_in_order_and_counts_the_others(project):
    for number, name in enumerate(
        ["d/b.jsonl", "d/a/z.jsonl", "d/.hidden.jsonl", "d/README.md", "d/photo.jpg"]
    ):
        project.write(name, sums(1, number))
    assert origins(project.job(sources=["d"])) == ["d/a/z.jsonl:1", "d/b.jsonl:1"]
    assert sum(project.prepare()["notes"].values()) == 2
    assert origins(project.job(sources=["d/**/z.*"])) == ["d/a/z.jsonl:1"]
    assert origins(project.job(sources=[{"path": "d", "include": "b.*"}])) == ["d/b.jsonl:1"]


def test_a_split_picks_files_by_name(project):
    project.write("d/train-0.jsonl", sums(1))
    project.write("d/valid.jsonl", sums(1, 1))
    assert origins(project.job(sources=[{"path": "d", "split": "validation"}])) == ["d/valid.jsonl:1"]
    assert (
        "no split 'trian'. Did you mean 'train'?"
        in project.job(sources=[{"path": "d", "split": "trian"}]).refusal()
    )


@pytest.mark.parametrize(("name", "pack"), [("data.zip", zipped), ("data.tar.gz", tarred)])
class TestArchives:
    def test_its_top_folder_may_have_any_name(self, project, name, pack):
        project.write(name, pack({"other-v2/a.jsonl": jsonl(sums(1)), "__MACOSX/._a.jsonl": "junk"}))
        assert origins(project.job(sources=[name])) == [f"{name}/other-v2/a.jsonl:1"]

    @pytest.mark.parametrize("member", ["../out.jsonl", "a/../../out.jsonl", "{folder}/out.jsonl"])
    def test_a_member_that_points_outside_is_refused(self, fresh, name, pack, member):
        fresh.write(name, pack({member.format(folder=fresh.folder): jsonl(sums(1))}))
        assert "points outside" in fresh.job(sources=[name]).refusal()
        assert not list(fresh.folder.rglob("out.jsonl"))

    def test_unpacking_past_the_limit_is_refused(self, project, name, pack):
        project.write(name, pack({"a.jsonl": " " * 100_000}))
        assert (
            "max_unpacked_bytes: 999"
            in project.job(sources=[{"path": name, "max_unpacked_bytes": 999}]).refusal()
        )

    def test_a_corrupt_one_is_refused(self, project, name, pack):
        project.write(name, pack({"a.jsonl": jsonl(sums(50))})[:200])
        assert name in project.job(sources=[name]).refusal()


def test_a_link_in_an_archive_is_refused(project):
    project.write("a.tgz", tarred({"a.jsonl": None}))
    assert "is a link" in project.job(sources=["a.tgz"]).refusal()


def test_office_files_are_not_taken_for_archives(project):
    from headrace.plugins.sources.streams import File

    assert not archives.is_archive(File("a.xlsx", project.write("a.xlsx", zipped({"sheet.xml": ""}))))


def test_a_dataset_saved_to_disk_gives_the_records_of_its_split(project):
    import datasets

    parts = {"train": sums(3), "test": sums(2, 3)}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})
    saved.save_to_disk(project.folder / "saved")
    assert project.job(sources=["saved"]).ids() == project.job(parts["train"]).ids()
    assert project.job(sources=[{"path": "saved", "split": "test"}]).ids() == project.job(parts["test"]).ids()
    assert project.job(sources=["saved/test"]).ids() == project.job(parts["test"]).ids()


class TestHub:
    @pytest.fixture
    def publish(self, site, monkeypatch):
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", site.url)
        template = site.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")

        def dataset(files, commit="a" * 40, **card):
            info = {
                "id": "me/set",
                "sha": commit,
                "siblings": [{"rfilename": name} for name in files],
                "cardData": card,
            }
            for revision in ("", "/revision/refs%2Fconvert%2Fparquet"):
                site.add(f"/api/datasets/me/set{revision}", json.dumps(info))
            for name, records in files.items():
                site.add(
                    f"/datasets/me/set/resolve/{commit}/{name}",
                    jsonl(records) if isinstance(records, list) else records,
                )

        return dataset

    def test_the_train_split_is_the_default_and_a_new_commit_fetches_only_what_changed(
        self, project, publish, site
    ):
        files = {"README.md": [], "data/train-0.jsonl": sums(1), "data/test-0.jsonl": sums(1, 1)}
        publish(files)
        assert origins(project.job(sources=["hf://me/set"])) == ["hf://me/set/data/train-0.jsonl:1"]
        assert site.log[-1][1]["Authorization"] == "Bearer hf_secret"
        publish(files | {"data/train-1.jsonl": sums(1, 2)}, commit="b" * 40)
        assert len(origins(project)) == 2
        assert sorted(site.statuses[-2:]) == [200, 304]

    def test_the_card_names_subsets_and_splits(self, project, publish):
        subsets = [
            {"config_name": name, "data_files": [{"split": "x", "path": f"{name}/*"}]} for name in "ab"
        ]
        publish({"a/0.jsonl": sums(1), "b/0.jsonl": sums(1, 1)}, configs=subsets)
        assert "`subset`: a, b" in project.job(sources=["hf://datasets/me/set"]).refusal()
        assert origins(project.job(sources=[{"path": "hf://me/set", "subset": "b"}])) == [
            "hf://me/set/b/0.jsonl:1"
        ]
        assert origins(project.job(sources=["hf://me/set/a"])) == ["hf://me/set/a/0.jsonl:1"]

    @pytest.mark.parametrize(
        "card",
        [
            {},
            {"configs": [{"config_name": "default", "data_files": "*.jsonl"}]},
            {
                "configs": [
                    {
                        "config_name": "x",
                        "data_files": [
                            {"split": "train", "path": "*.jsonl"},
                            {"split": "test", "path": "test/*"},
                        ],
                    }
                ]
            },
        ],
    )
    def test_test_files_are_not_trained_on(self, project, publish, card):
        name = "a.jsonl" if card else "train/a.jsonl"
        publish(
            {name: sums(1), "test/b.jsonl": sums(1, 1), **({} if card else {"eval/c.jsonl": sums(1, 2)})},
            **card,
        )
        assert origins(project.job(sources=["hf://me/set"])) == [f"hf://me/set/{name}:1"]

    def test_the_parquet_export_has_subsets_and_splits(self, project, publish):
        def parquet(records):
            sink = io.BytesIO()
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
            return sink.getvalue()

        folders = ("a/train", "b/partial-train", "b/test")
        publish({f"{folder}/0000.parquet": parquet(sums(1, n)) for n, folder in enumerate(folders)})
        path = "hf://me/set@refs/convert/parquet"
        assert "`subset`: a, b" in project.job(sources=[path]).refusal()
        assert origins(project.job(sources=[{"path": path, "subset": "b"}])) == [
            "hf://me/set/b/partial-train/0000.parquet#1"
        ]
        assert "only the start" in "".join(project.prepare()["notes"])
        assert origins(project.job(sources=[f"{path}/b/test"])) == ["hf://me/set/b/test/0000.parquet#1"]

    @pytest.mark.parametrize("split", ["train", "test"])
    def test_a_zip_may_hold_all_splits_or_one(self, project, publish, split):
        members = {"train.jsonl": jsonl(sums(1)), "test.jsonl": jsonl(sums(1, 1))}
        job = project.job(sources=[{"path": "hf://me/set", **({"split": split} if split == "test" else {})}])
        publish({"data.zip": zipped(members)})
        assert origins(job) == [f"hf://me/set/data.zip/{split}.jsonl:1"]
        publish({name.replace("jsonl", "zip"): zipped({"a.jsonl": text}) for name, text in members.items()})
        assert origins(job) == [f"hf://me/set/{split}.zip/a.jsonl:1"]

    def test_a_card_s_only_split_has_all_its_files_whatever_their_names(self, project, publish):
        names = ["extra.jsonl", "train.jsonl", "unit_test_gen.jsonl"]
        configs = [{"config_name": "x", "data_files": [{"split": "train", "path": names}]}]
        publish({name: sums(1, n) for n, name in enumerate(names)}, configs=configs)
        assert origins(project.job(sources=["hf://me/set"])) == [f"hf://me/set/{name}:1" for name in names]

    @pytest.mark.parametrize("split", ["train_sft", "eval"])
    def test_a_split_that_datasets_does_not_know_is_found_by_name(self, project, publish, split):
        names = ("train_sft", "train_gen", "eval", "test")
        publish({f"{name}.jsonl": sums(1, n) for n, name in enumerate(names)})
        job = project.job(sources=[{"path": "hf://me/set", "split": split}])
        assert origins(job) == [f"hf://me/set/{split}.jsonl:1"]

    def test_an_archive_beside_data_files_is_skipped(self, project, publish):
        publish(
            {"a.jsonl": sums(1), "b.jsonl": sums(1, 1), "raw.zip": zipped({"c.jsonl": jsonl(sums(1, 2))})}
        )
        assert origins(project.job(sources=["hf://me/set"])) == [
            f"hf://me/set/{name}.jsonl:1" for name in "ab"
        ]
        assert "archives beside" in "".join(project.prepare()["notes"])

    def test_a_card_cannot_reach_outside_its_dataset(self, project, publish):
        publish({"a.jsonl": sums(1)}, configs=[{"config_name": "x", "data_files": "../*"}])
        assert "points outside" in project.job(sources=["hf://me/set"]).refusal()

    def test_an_unknown_dataset_is_a_job_error(self, project, publish):
        assert "no dataset me/other" in project.job(sources=["hf://me/other"]).refusal()


def test_split_and_include_choose_among_the_matches_of_a_glob(project):
    for number, name in enumerate(["training-data/train.jsonl", "training-data/test.jsonl"]):
        project.write(f"d/{name}", sums(1, number))
    for source in (
        {"path": "d/*/*", "split": "train"},
        {"path": "d/*/*", "include": "tr*n.jsonl"},
        {"path": "d", "split": "train"},
    ):
        assert origins(project.job(sources=[source])) == ["d/training-data/train.jsonl:1"]
    assert "no split 'dev'" in project.job(sources=[{"path": "d/*/*", "split": "dev"}]).refusal()


@pytest.mark.parametrize("damage", ["cut between members", "bad header", "bad checksum"])
def test_a_tar_never_loses_members_silently(fresh, damage):
    packed = tarred({"a.jsonl": jsonl(sums(1)), "b.jsonl": jsonl(sums(1, 1))})
    plain = gzip.decompress(packed)
    content = {
        "cut between members": plain[:1024],
        "bad header": plain[:1024] + b"?" + plain[1025:],
        "bad checksum": packed[:-8] + bytes(4) + packed[-4:],
    }
    fresh.write("a.tar", content[damage])
    assert "corrupt or truncated" in fresh.job(sources=["a.tar"]).refusal()


def test_names_that_are_not_utf_8_are_read(fresh):
    name = os.fsdecode(b"caf\xe9")
    fresh.write(f"d/{name}/{name}.jsonl", sums(1))
    for path in ("d", "d/*/*.jsonl"):
        assert origins(fresh.job(sources=[path])) == ["d/caf\\xe9/caf\\xe9.jsonl:1"]


def test_only_the_download_task_imports_datasets():
    modules = (
        "headrace.cli.main, headrace.flows.prepare, headrace.plugins.sources.hub, headrace.plugins.chat.kind"
    )
    program = f"import sys, {modules}; sys.exit('datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
