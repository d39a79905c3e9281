"""Text, tags and dates through the commands, the registry and the MLflow model."""

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient

from support.cli import halograph
from support.ingesting import Ingester, features_of

pytestmark = pytest.mark.slow
TOPICS = {"cook": ["baking bread", "spicy soup", "fresh pasta"], "sport": ["football match", "tennis court", "ski run"]}
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def probabilities(table):
    return np.stack(table.sort_values("id").probabilities)


def test_a_first_job_learns_from_text_and_its_model_reads_new_tables_the_same_way(tmp_path, prefect):
    random = np.random.default_rng(0)
    labels = random.choice(list(TOPICS), 300)
    nodes = pd.DataFrame({"id": range(300), "views": random.lognormal(5, 3, 300).round(2), "label": labels})
    nodes["bio"] = [f"I like {random.choice(TOPICS[label])} since {1900 + at}" for at, label in enumerate(labels)]
    nodes["badges"] = [";".join(random.choice(list("abcde"), random.integers(4))) for _ in labels]
    nodes["joined"] = pd.to_datetime(random.integers(1.5e9, 1.7e9, 300), unit="s")
    nodes.loc[::9, ["views", "joined"]] = None
    nodes.to_csv(tmp_path / "nodes.csv", index=False)
    edges = pd.DataFrame(random.integers(300, size=(600, 2)), columns=["src", "dst"])
    edges.to_csv(tmp_path / "edges.csv", index=False)

    halograph("init", "edges.csv", "nodes.csv", cwd=tmp_path)
    result = halograph("run", "job.yaml", "--set", "train.epochs=60", "--workers", 2, "--json", cwd=tmp_path).json()
    assert result["metrics"]["test_accuracy"] > 0.9  # only the text tells the classes apart
    trained, name = probabilities(pd.read_parquet(result["predictions"])), result["model"]["name"]

    uri = result["mlflow"]["tracking_uri"]
    source = MlflowClient(uri, uri).get_model_version_download_uri(name, "1")
    served = mlflow.pyfunc.load_model(source).predict({"edges": edges, "nodes": nodes.drop(columns="label")})
    np.testing.assert_allclose(probabilities(served), trained, atol=1e-4)

    data = {"edges": {"path": "edges.csv", "undirected": True}, "nodes": {"path": "nodes.csv"}}
    (tmp_path / "bare.yaml").write_text(yaml.safe_dump({"data": data}))
    scored = halograph("predict", "bare.yaml", "--model", f"{name}@champion", "--json", cwd=tmp_path).json()
    np.testing.assert_allclose(probabilities(pd.read_parquet(scored["predictions"])), trained, atol=1e-4)


def test_a_sentence_model_by_name_and_by_folder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    load, texts = Ingester(tmp_path), ["A dog barks.", "The puppy is barking.", "Interest rates rose."]

    def vectors(model):
        return features_of(load("src,dst\n0,1\n", {"id": range(3), "bio": texts}, node=reading(model)))

    def reading(model):
        return {"text": ("bio",), "text_model": str(model)}

    by_name, model = vectors(MODEL), library.SentenceTransformer(MODEL, device="cpu", local_files_only=True)
    np.testing.assert_allclose(by_name, model.encode(texts), atol=1e-5)
    model.save(str(tmp_path / "model"))
    np.testing.assert_allclose(vectors(tmp_path / "model"), by_name, atol=1e-5)
    empty = load.write("empty/notes.txt", "no model").parent
    assert "could not be loaded" in load.refusal("src,dst\n0,1\n", {"id": range(3), "bio": texts}, node=reading(empty))
