import pytest

from halograph.flows.reports.plots import figures_of, save_figures
from halograph.trainer.objectives.node_classification import NodeClassification
from support.awkward import AWKWARD

SCORES = NodeClassification.shown


def epoch(number, workers, *, validated=True, hits=3):
    phases = {"compute_seconds": [number + rank for rank in range(workers)], "wait_seconds": [0.5] * workers}
    return {
        "epoch": number,
        "loss": 1 / (number + 1),
        "val": {"loss": 2.0, "accuracy": 0.1 * number} if validated else {},
        "ranks": {
            **phases,
            "bytes_sent": [1000 * (sender + 1) * (workers - 1) + 500 for sender in range(workers)],
            "cache_hits": [hits] + [0] * (workers - 1),
            "cache_misses": [hits / 3] + [0] * (workers - 1),
        },
        "row_bytes": [[1000 * (sender + 1) * (sender != to) for to in range(workers)] for sender in range(workers)],
    }


@pytest.mark.filterwarnings("error")
def test_after_a_restart_the_curves_are_whole_and_the_workers_are_those_that_remain(tmp_path):
    history = [epoch(number, 3 if number < 2 else 2) for number in range(5)]
    figures = figures_of(history, SCORES, ["w0", "$w2^$"], predicted_hit_rate=0.7)

    assert list(figures["learning-curves"].axes[0].lines[0].get_ydata()) == [record["loss"] for record in history]
    times = figures["time-by-worker"].axes[0]
    assert "epochs 4 to 5" in times.get_title()
    assert [(bar.get_x(), bar.get_width()) for bar in times.patches] == [(0, 3.5), (0, 4.5), (3.5, 0.5), (4.5, 0.5)]
    links = {text.get_position(): text.get_text() for text in figures["link-traffic"].axes[0].texts}
    assert links == {(1, 0): "1.0 kB", (0, 1): "2.0 kB", (2, 0): "500.0 B", (2, 1): "500.0 B"}
    assert figures["link-traffic"].axes[0].get_title().startswith("4.0 kB sent in an epoch")
    assert list(figures["cache"].axes[0].lines[0].get_ydata()) == [0.75] * 5

    save_figures(figures, tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == sorted(figures)


def test_validation_curves_have_only_the_epochs_that_were_validated():
    history = [epoch(number, 1, validated=number in (1, 3, 4)) for number in range(5)]
    losses, scores = figures_of(history, SCORES, ["w0"])["learning-curves"].axes
    assert [list(line.get_xdata()) for line in losses.lines + scores.lines] == [[1, 2, 3, 4, 5], [2, 4, 5], [2, 4, 5]]


@pytest.mark.filterwarnings("error")
def test_one_epoch_on_one_worker_without_validation_draws_only_what_there_is(tmp_path):
    figures = figures_of([epoch(0, 1, validated=False, hits=0)], SCORES, ["w0"])
    assert {name: len(figure.axes) for name, figure in figures.items()} == {"learning-curves": 1, "time-by-worker": 1}
    save_figures(figures, tmp_path)


@pytest.mark.filterwarnings("error")
def test_every_worker_is_in_the_legend_whatever_its_name():
    figure = figures_of([epoch(0, len(AWKWARD) + 1)], SCORES, [*AWKWARD, "long" * 100])["cache"]
    figure.draw_without_rendering()
    labels = [text.get_text().strip() for text in figure.axes[0].get_legend().texts]
    assert len(labels) == len(AWKWARD) + 2 and {"b\\r# head", "_g_ [h](i) ```"} <= set(labels)


def test_names_that_the_font_lacks_give_way_to_ranks():
    axes = figures_of([epoch(0, 2)], SCORES, ["東", "西"])["time-by-worker"].axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["rank 0", "rank 1"]


def test_many_workers_get_a_scale_instead_of_a_figure_in_each_cell():
    links, scale = figures_of([epoch(0, 12)], SCORES, [f"w{rank}" for rank in range(12)])["link-traffic"].axes
    assert not links.texts
    assert scale.get_ylim() == (0, 12000)
