"""Validation during a training, its logs, and the estimate of its time."""

import sys

import pytest

from protocols import checkpoints
from protocols.checkpoints import CheckpointMeta
from protocols.training import estimate, loggers
from protocols.training.trainer import Trainer
from registry.curves import thinned
from reports.figures.charts import training_chart
from reports.report import write_report
from tests.tools import read_csv
from tests.training.test_steps import CPU, Hardware, trainer_of

WATCHED = {"train.steps": 5, "train.validate_every": 2}


def test_a_long_curve_is_thinned_to_means():
    assert thinned([(step, step % 3) for step in range(1, 251)])[-2:] == ((249, 1.0), (250, 1.0))
    assert len(thinned([(step, 0.5) for step in range(1, 251)])) == 84


def test_validation_is_shown_everywhere_and_changes_neither_the_weights_nor_the_row(bench, capsys):
    (watched,) = bench.run("baseline", WATCHED, validation=True, device="cpu")
    printed, (file,) = capsys.readouterr().err, bench.checkpoints()
    curves = CheckpointMeta.of(file).curves
    assert (curves.classes, curves.episodes, curves.chosen_step) == ("held-out", 12, 5)
    assert [step for step, _ in curves.miou] == [0, 2, 4, 5]
    assert watched.model.curves == {"episodic": curves}
    assert f"Step 4: mIoU {curves.miou[2][1]:.2f} on 12 episodes of the held-out classes" in printed
    rows = [
        (row["step"], row["kept"], float(row["miou"])) for row in read_csv(file.with_name("loss.csv")) if row["miou"]
    ]
    assert rows == [
        (str(step), "yes" if step == 5 else "", pytest.approx(miou, rel=1e-5)) for step, miou in curves.miou
    ]

    (untrained,) = bench.run("baseline", {"train.steps": 0}, validation=True, device="cpu")
    (plain,) = bench.run("baseline", {"train.steps": 5}, validation=True, device="cpu", out=bench.out / "plain")
    assert (curves.miou[0][1], curves.miou[-1][1]) == (untrained.scores.miou, plain.scores.miou)
    assert (plain.model.weights_hash, plain.model.changes) == (watched.model.weights_hash, watched.model.changes)
    assert bench.job("baseline", {"train.steps": 5}, validation=True).trained


def test_the_test_classes_are_watched_only_on_request_and_choose_only_if_told(bench, capsys, monkeypatch):
    assert "Add --validate" in bench.refusal(capsys, "baseline", "train.validate_every=2")
    assert not bench.checkpoints()
    monkeypatch.setattr("protocols.jobs.runner.preflight", lambda *_: None)
    for rule, kept in (("last", 5), ("best", 2)):
        scores = iter([90.0, 40.0, 30.0, 20.0])
        monkeypatch.setattr("protocols.jobs.validation._miou", lambda *_, scores=scores: next(scores))
        (result,) = bench.run("baseline", WATCHED | {"train.validate_on": "test", "protocol.checkpoint": rule})
        assert (result.model.curves["episodic"].chosen_step, result.model.curves["episodic"].classes) == (kept, "test")
        assert ("train.validate_every" in result.model.changes) == (rule == "best")
    assert "Kept the weights of step 2, which scored highest" in capsys.readouterr().err
    assert not bench.job("baseline", WATCHED | {"train.validate_every": 3, "protocol.checkpoint": "best"}).trained


def run_with_a_crash(bench, monkeypatch, **options):
    train_step, crashed = Trainer.train_step, []

    def crashing(trainer, batch):
        if trainer.step == 3 and not crashed:
            crashed.append(True)
            raise SystemExit
        return train_step(trainer, batch)

    monkeypatch.setattr("protocols.training.loop.SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "train_step", crashing)
    with pytest.raises(SystemExit):
        bench.run("baseline", WATCHED, validation=True, **options)
    return bench.run("baseline", WATCHED, validation=True, **options)[0].model.curves["episodic"]


def test_every_service_gets_the_curves_in_one_run_across_a_resume(bench, monkeypatch, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (offline | {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sent, send = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row, **how: sent.append((run.id, row)) or send(run, row, **how))
    curves = run_with_a_crash(bench, monkeypatch, device="cpu", log=["tensorboard", "wandb", "mlflow"])
    wandb.teardown()

    events = EventAccumulator(str(*bench.out.glob("logs/tensorboard/*/*/*"))).Reload()
    client = mlflow.MlflowClient(f"sqlite:///{bench.out}/logs/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("fssbench").experiment_id])
    assert (len({run_id for run_id, _ in sent}), run.data.params["train.steps"]) == (1, "5")
    for name, points in (("train/loss", curves.loss), ("held-out/miou", curves.miou)):
        expected = [(step, pytest.approx(value, rel=1e-3)) for step, value in points]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
        assert [(row["step"], row[name]) for _, row in sent if name in row] == expected
        assert [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)] == expected
    assert [len(curves.loss), len(curves.miou)] == [5, 4]


def test_a_missing_service_stops_the_run_at_once_and_a_failing_one_does_not(bench, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        assert 'pip install ".[wandb]"' in bench.refusal(capsys, "baseline", "--log", "wandb")
    monkeypatch.setattr(loggers._backends().TensorboardVisBackend, "add_scalars", lambda *_: 1 / 0)
    bench.run("baseline", log=["tensorboard"])
    assert capsys.readouterr().err.count("goes on without --log tensorboard") == 1
    assert all(tensor.isfinite().all() for tensor in checkpoints.read_tensors(*bench.checkpoints()).values())


def test_the_estimate_counts_cached_images_once_and_the_optimiser_once_a_step(bench, monkeypatch):
    """On a clock that only encoding an image (1 s) and an optimiser step (3 s) advance."""
    clock = [0.0]

    def costing(work, seconds):
        return lambda *given: clock.__setitem__(0, clock[0] + seconds(*given)) or work(*given)

    def timed_trainer():
        settings = {"train.steps": 30, "train.augment": "none", "batch_statistics": False}
        trainer = trainer_of(bench, "pfenet", settings, Hardware(CPU, cache_bytes=2**30))
        trainer.network.encode = costing(trainer.network.encode, len)
        trainer.update = costing(trainer.update, lambda: 3)
        return trainer

    monkeypatch.setattr(estimate.time, "perf_counter", lambda: clock[0])
    estimated, real = estimate.training_seconds(timed_trainer()), timed_trainer()
    clock[0] = 0.0
    for batch in real.batches():
        real.train_step(batch)
    assert clock[0] == 68 + 3 * 30
    assert estimated == pytest.approx(clock[0], rel=0.15)


def test_the_report_draws_the_curves_and_says_what_chose_the_checkpoint(bench):
    (result,) = bench.run("baseline", WATCHED | {"protocol.checkpoint": "best"}, validation=True)
    curves = result.model.curves["episodic"]
    loss, scores = ([line.get_xydata().tolist() for line in axes.lines] for axes in training_chart([result]).axes)
    assert loss == [[list(point) for point in curves.loss]]
    assert scores == [[list(point) for point in curves.miou], [[curves.chosen_step, result.scores.miou]]]
    write_report(bench.out)
    page = (bench.out / "report.html").read_text("utf-8")
    assert "<figcaption>Training of Baseline" in page
    assert "chosen on the held-out episodes that it is scored on" in page
