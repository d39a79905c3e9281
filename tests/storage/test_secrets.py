import pytest

from halograph.storage.secrets import without_secrets


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://ml:s3cret@localhost:5432/x", "postgresql://ml:***@localhost:5432/x"),
        ("ftp://me@team:p@ss:word@localhost/a@b.csv", "ftp://me@team:***@localhost/a@b.csv"),
        ("s3://KEY:se/cr+et@bucket/edges.csv", "s3://KEY:***@bucket/edges.csv"),
        ("ftp://me:1234@localhost", "ftp://me:***@localhost"),
        ("redis://:s3cret@localhost", "redis://:***@localhost"),
        ("https://t0ken@localhost/edges.csv", "https://***@localhost/edges.csv"),
        ("zip://e.csv::ftp://me:s3cret@localhost/a.zip", "zip://e.csv::ftp://me:***@localhost/a.zip"),
        (
            "http://localhost/e?X-Amz-Credential=a%2Fb&X-Amz-Expires=60&X-Amz-Signature=f00",
            "http://localhost/e?X-Amz-Credential=***&X-Amz-Expires=60&X-Amz-Signature=***",
        ),
        ("http://localhost/e?sv=1&sig=a%3D::file://b", "http://localhost/e?sv=1&sig=***::file://b"),
        ("postgresql://localhost/x?user=ml&password=s3cret", "postgresql://localhost/x?user=ml&password=***"),
        (
            "404, url='http://localhost/e?access_token=abc', then ftp://a:b@localhost and ftp://c:d@localhost",
            "404, url='http://localhost/e?access_token=***', then ftp://a:***@localhost and ftp://c:***@localhost",
        ),
    ],
)
def test_secrets_are_masked_once(text, masked):
    assert without_secrets(text) == masked
    assert without_secrets(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:5000/a@b",
        "http://[::1]:5000/#/models/a@champion",
        "models:/churn@champion",
        "abfss://container@account/edges.csv",
        "zip://edges.csv::file:///data/a@2.zip",
        "tcp://127.0.0.1:8786 belongs to me@localhost",
        "http://localhost/edges.csv?version=3",
    ],
)
def test_text_without_a_secret_is_unchanged(text):
    assert without_secrets(text) == text


def test_settings_are_masked_at_any_depth():
    settings = {"edges": [{"path": ("ftp://a:b@localhost/e",), "weight": None}], "seed": 3}
    assert without_secrets(settings) == {"edges": [{"path": ("ftp://a:***@localhost/e",), "weight": None}], "seed": 3}
