"""Comparisons on fresh seeds, tables with intervals, figures' notes, and the report."""

import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import optgrad as og
from optgrad.sweeps.analysis.statistics import compared
from tests.toys import adam, parabola, regression, sgd, sweep

SPACE, BOTH = og.grid(lr=[0.01, 0.1]), {"adam": adam, "sgd": sgd}


def test_winners_are_compared_on_fresh_paired_seeds_and_on_the_test_split(tmp_path, trained):
    result = sweep(regression(), BOTH, SPACE, steps=12, seeds=2, store=tmp_path)
    with pytest.raises(ValueError, match="no code to train more"):
        og.load(tmp_path).compare("adam", "sgd")
    found = result.compare("adam", "sgd")
    spaces = {k: og.grid(lr=x.hyperparams["lr"]) for k, x in result.best_per("optimizer").items()}
    fresh = sweep(regression(), BOTH, spaces, steps=12, seeds=range(10**9, 10**9 + 10))
    test = stats.ttest_rel(*fresh.data.test_loss.min("lr").squeeze())
    expected = *test.confidence_interval(), test.pvalue
    assert (found.low, found.high, found.p_value) == pytest.approx(expected, rel=1e-3)
    assert (found.metric, found.difference) == (
        "test_loss",
        pytest.approx(np.mean(expected[:2]), rel=1e-3),
    )
    trained.clear()
    assert repr(og.load(tmp_path).compare("adam", "sgd")) == repr(found)
    assert (
        result.compare("sgd", ["adam"], seeds=4)["adam"].values["sgd"].tolist()
        == found.values["sgd"][:4].tolist()
    )
    table = og.load(tmp_path).winners(seeds=10).set_index("optimizer")
    assert table.test_loss["adam"] - table.test_loss["sgd"] == pytest.approx(found.difference)
    assert not trained


def test_more_trials_alone_win_no_more_often_than_the_level_allows():
    def task(luck):
        def init(key):
            return jax.random.normal(jax.random.fold_in(key, luck))

        return og.Task(init, lambda w, batch, key: w)

    # Every configuration is as good as any other. One sweep holds 60 separate contests.
    repeats, optimizers = 60, dict.fromkeys(["many", "few"], og.sgd(0.0))
    lucks = np.arange(repeats * 33).reshape(repeats, 33)
    spaces = {"many": og.grid(luck=lucks[:, 1:].ravel()), "few": og.grid(luck=lucks[:, 0])}
    result = sweep(task, optimizers, spaces, steps=1, seeds=2)
    naive = [result.best(luck=each.tolist()).hyperparams["optimizer"] for each in lucks]
    verdicts = [result.compare("many", "few", luck=each.tolist()).better for each in lucks]
    assert naive.count("many") > 0.85 * repeats
    assert repeats - verdicts.count(None) <= stats.binom.ppf(0.99, repeats, 0.05)


def test_the_level_holds_for_all_rivals_together():
    noise, wrong = np.random.default_rng(0).standard_normal((200, 5, 10)), 0
    for first, *rivals in noise:
        values = [compared({"a": first, "b": x}, "loss", 1, 0.9, len(rivals)) for x in rivals]
        assert all((each.better is None) == (each.low < 0 < each.high) for each in values)
        wrong += any(each.better for each in values)
    assert 5 < wrong <= 0.1 * len(noise)


@pytest.mark.parametrize(
    ("ours", "theirs", "sign", "better", "words"),
    [
        ([1.0] * 8, [2.0] * 8, 1, "a", "a beats b"),
        ([1.0] * 8, [2.0] * 8, -1, "b", "b beats a"),
        ([1.0] * 8, [1 + 1e-7] * 8, 1, None, "not told apart"),
        ([1.0] * 8, [np.nan] * 8, 1, "a", "b diverged on 8"),
        ([1.0] * 8, [2.0] * 7 + [1e6], 1, "a", "b diverged on 1"),
        ([1.0] * 11 + [np.nan], [2.0] * 12, 1, None, "a diverged on 1"),
    ],
)
def test_constant_and_diverged_runs_get_a_sound_verdict(ours, theirs, sign, better, words):
    found = compared({"a": np.array(ours), "b": np.array(theirs)}, "loss", sign, 0.95, 1)
    assert (found.better, words in repr(found)) == (better, True)


def test_tables_have_t_intervals_and_steps_to_a_target():
    result = sweep(regression(), BOTH, SPACE, steps=12, seeds=2, eval_every=4)
    first = result.winners(target=1.0, level=0.8).iloc[0]
    cell = {"optimizer": first.optimizer, "lr": result.best().hyperparams["lr"]}
    runs = {"val_loss": result.data.val_loss[..., -1], "steps_to_target": result.steps_to(1.0)}
    for name, values in runs.items():
        values = values.sel(cell).values
        margin = stats.t.ppf(0.9, 1) * stats.sem(values)
        ends = first[f"{name}_low"], first[f"{name}_high"]
        assert ends == pytest.approx(values.mean() + margin * np.array([-1, 1]), rel=1e-4)
    assert result.summary(level=0.8).val_loss_low[0] == first.val_loss_low
    for mistake, message in [
        (("adam", "adam"), "different"),
        (("adam", "lion"), "no value 'lion'"),
        (("adam", "sgd", "test_loss"), "test split"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.compare(*mistake)


def note_of(ax):
    return " ".join(ax.texts[0].get_text().split())


def test_figures_say_what_they_show_and_what_they_leave_out():
    space = og.grid(learning_rate=[0.1, 0.5, 0.9, 1.5, 30], momentum=[0, 0.1], nesterov=False)
    result = sweep(parabola(), og.sgd, space, steps=4, seeds=2, eval_every=1)
    curves = note_of(result.plot_curves(by="learning_rate", momentum=0))
    assert "Means over 2 seeds, within their range" in curves
    assert "Above the frame: 8 values" in curves
    assert "Fixed: nesterov=False, momentum=0" in curves
    assert "★ learning_rate=0.9, momentum=0." in note_of(
        result.plot_heatmap("learning_rate", "momentum")
    )
    assert "Above the frame" in note_of(result.plot_sensitivity("learning_rate"))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_labels_stay_text(tmp_path):
    label, task = (
        "<script>$x^$</script>",
        og.Task(jax.random.normal, lambda x, batch, key: jnp.abs(x)),
    )
    result = sweep(task, {label: sgd, "none": og.sgd(0.0)}, SPACE, steps=3, store=tmp_path)
    (unsure,) = og.load(tmp_path).report(tmp_path / "report.html")
    assert "not been confirmed on fresh seeds" in unsure
    (sentence,) = result.report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert sentence.startswith(f"{label} beats none")
    assert all(words in page.text for words in (sentence, "lr=0.1", jax.__version__))
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a"}
    assert [x["src"][:10] for tag, x in page.tags if tag == "img"] == ["data:image"] * 4


def test_a_lone_winner_is_confirmed_and_an_optimizer_without_one_is_named(tmp_path):
    result = sweep(parabola(), {"sgd": sgd, "wild": og.sgd(1e30)}, SPACE, steps=4)
    assert result.winners().note.tolist() == ["on the grid's edge in lr", "no healthy run"]
    with pytest.raises(ValueError, match="wild has no winner"):
        result.compare("sgd", "wild")
    with pytest.raises(ValueError, match="Pass eval_every"):
        result.winners(target=0.1)
    first, second = result.report(tmp_path / "report.html")
    assert first.startswith("The best setting is lr=0.1: its train_loss is 0.2152")
    assert second == "wild has no healthy run."
