"""The query and the user part of a URL reach nothing that the pack writes or passes on."""

import random
import string

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_nanwatch import NanWatch
from lightning_nanwatch.cli import main
from lightning_nanwatch.records.redaction import redact
from lightning_nanwatch.replay.samples.ids import bounded
from tests.support.models import NAN, Net, Ready, fit, the_alarm
from tests.support.ranks import launch
from tests.support.records import OnRecords, in_order, named, records

SIGNED = "https://ann:SECRET@bucket.example/37.png?X-Amz-Signature=SECRET"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:SE/CRET@bucket/a.png", "s3://bucket/a.png"),
        ("postgresql://ann:p@ss@host:5432/db?sslkey=x", "postgresql://host:5432/db"),
        ("see (https://token@host/a?b).", "see (https://host/a)."),
        ("Max retries exceeded with url: /a.png?sig=x (Caused by", "Max retries exceeded with url: /a.png (Caused by"),
        ("http://h/a?name=my file&sig=x failed", "http://h/a file failed"),
        ("No such file: 'https:/ann:pw@host/a.png?sig=x'", "No such file: 'https:/host/a.png'"),
        (r'{"url": "https:\/\/ann:pw@host\/a"}', r'{"url": "https:\/\/host\/a"}'),
        ("https://host/my cat.png?token", "https://host/my cat.png"),
        ("zip://21.png::https://ann:pw@host/a.zip?sig=x", "zip://21.png::https://host/a.zip"),
    ],
)
def test_secrets_are_taken_out(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    ["https://host:80/a@2x.png", "what? a = b", "ann@host:/a", "x = a & b == c", "C:\\a?.png", "tiles/z=3&x=1.png"],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_no_part_of_a_secret_survives_in_an_id_that_is_cut_short():
    draw = random.Random(0)
    for _ in range(300):
        path = "".join(draw.choices("abc/._-", k=draw.randrange(300)))
        user, query = ("".join(draw.choices(string.digits + "%+=/", k=draw.randrange(1, 400))) for _ in range(2))
        assert not set(bounded(f"https://u:p{user}@host/{path}?k={query}")) & set(string.digits)


def leaks(folder, exits):
    assert main(["report", str(folder), "--html"]) == 0
    files = [path.name for path in folder.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    return files + [each.output for each in exits if "SECRET" in each.output]


def watch_that_writes(folder):
    return NanWatch(on_incident=lambda incident: (folder / "webhook").write_text(repr(incident)))


def test_a_signed_url_as_a_samples_id(tmp_path):
    def job(rank):
        rows = records(x={37: torch.full((6,), NAN)}, file_name={37: SIGNED})
        stop = fit(tmp_path, OnRecords(), in_order(rows, rank), [watch_that_writes(tmp_path)]).error
        print(stop)

    assert not leaks(tmp_path, launch(job))
    assert named(the_alarm(tmp_path)) == [(37, "https://bucket.example/37.png")]
    assert "37.png" in (tmp_path / "webhook").read_text()


@pytest.mark.parametrize("place", ["loader", "step"])
def test_a_signed_url_in_an_exception_that_itself_stays_as_it_is(tmp_path, place):
    def fail(*_):
        raise RuntimeError(f"connection refused for {SIGNED}")

    class Remote(Ready):
        def __getitem__(self, index):
            return fail() if (place, index) == ("loader", 37) else self.items[index]

    def job(rank):
        model = Net(
            lambda self, batch, at: fail() if (place, rank, at) == ("step", 1, 2) else OnRecords.loss(self, batch)
        )
        data = in_order(Remote(records()), rank, num_workers=1)
        fit(tmp_path, model, data, [watch_that_writes(tmp_path)], logger=CSVLogger(tmp_path))

    exits = launch(job)
    assert not leaks(tmp_path, exits) and SIGNED in exits[1].error
    assert (the_alarm(tmp_path).kind, the_alarm(tmp_path).ranks) == ("exception", [1])
