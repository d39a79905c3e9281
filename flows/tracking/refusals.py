"""Tells an MLflow that is down from one that will refuse for ever, unless somebody does something."""

import re
from collections.abc import Iterator

from halograph.flows.services.proxies import proxy_hint
from halograph.storage.errors import InputError
from halograph.storage.secrets import without_secrets

CAUSE_LENGTH = 300

# By the words of the error or of its causes, as MLflow wraps them all in one class. The first that matches counts.
REMEDIES = {
    r"ModuleNotFoundError.*boto": "Its artifacts are on S3: install Halograph with its `s3` extra.",
    r"ModuleNotFoundError.*psycopg2": "Install Halograph with its `postgres` extra.",
    r"ModuleNotFoundError|NoSuchModuleError|Could not find a registered artifact repository": (
        "Install the package that MLflow needs for this database or artifact store."
    ),
    r"Invalid Host header": "Start the server with `--allowed-hosts` naming this address, its port included.",
    r"CERTIFICATE_VERIFY_FAILED|suitable TLS CA certificate": (
        "Name the authority that signed its certificate in MLFLOW_TRACKING_SERVER_CERT_PATH, "
        "or for S3 in AWS_CA_BUNDLE."
    ),
    r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "The server does not speak TLS: start the address with http://.",
    r"NoCredentialsError|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|\(AccessDenied\)|NoSuchBucket": (
        "Its artifacts are on S3. See that the bucket exists, and give this machine credentials that may write to it."
    ),
    r"(error code|Tunnel connection failed:) 407": "Give the proxy's user and password in its variable.",
    r"error code 40[13]|40[13] Client Error|UNAUTHENTICATED|PERMISSION_DENIED": (
        "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, "
        "for an account that may write to the job's experiment and model."
    ),
    r"registry functionality is unavailable|FEATURE_DISABLED": (
        "The server has no model registry. Start it with a database as its `--backend-store-uri`."
    ),
    r"error code 40[45]|ENDPOINT_NOT_FOUND|not in a valid JSON format": (
        "That is no MLflow server, or one too old to have aliases, or a login page stands before it. "
        "Check tracking_uri, with any path that belongs to it."
    ),
    r"password authentication failed|no password supplied|Access denied for user|(database|role) \S+ does not exist": (
        "Check the user, password and database in tracking_uri."
    ),
    r"file is not a database|disk image is malformed": "The database is damaged. Restore it, or move it away.",
    r"readonly database|unable to open database file": "Let this user write to the database and its folder.",
    r"PermissionError|Read-only file system|NotADirectoryError": (
        "This machine cannot write to the experiment's artifact folder. Mount it at that path, "
        "or start the server with `--artifacts-destination` and give the job a new experiment."
    ),
}


class Refused(InputError):
    """Trying again will not help. The message says what will."""


def as_refusal(error: BaseException, uri: str) -> Refused | None:
    """None if the error may pass by itself."""
    if isinstance(error, Refused):
        return error
    words = "\n".join(f"{type(cause).__name__}: {cause}" for cause in _causes(error))
    for pattern, remedy in REMEDIES.items():
        if re.search(pattern, words):
            return refusal(uri, f"{summary(error)}. {remedy}{proxy_hint(uri)}")
    return None


def refusal(uri: str, reason: str) -> Refused:
    return Refused(without_secrets(f"MLflow at {uri} cannot be used: {reason}"))


def summary(error: BaseException) -> str:
    return without_secrets(str(error) or type(error).__name__).partition("\n")[0][:CAUSE_LENGTH].rstrip(". ")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
