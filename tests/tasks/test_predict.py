import pytest

from halograph.storage.errors import InputError
from halograph.tasks.predict import check_destination, publish
from support.s3 import s3, s3_endpoint  # noqa: F401


def test_a_destination_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    for url, message in [
        (str(tmp_path), "is the folder"),
        (f"{tmp_path}/file/out.parquet", "cannot write"),
        ("nosuch://bucket/out.parquet", "cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            check_destination(url)
    check_destination(f"{tmp_path}/new/out.parquet")
    assert list((tmp_path / "new").iterdir()) == []


@pytest.mark.slow
def test_predictions_replace_the_earlier_ones_on_s3(s3, tmp_path):  # noqa: F811
    url = f"{s3.url}/nightly/predictions.parquet"
    for content in (b"yesterday", b"today"):
        (tmp_path / "local").write_bytes(content)
        check_destination(url)
        publish(tmp_path / "local", url)
    s3.files.invalidate_cache()
    assert s3.files.cat(s3.files.find(s3.url)) == {url.removeprefix("s3://"): b"today"}
