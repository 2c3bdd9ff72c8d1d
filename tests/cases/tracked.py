"""Logs to a tracker as its own guide says to, with its server named in code where that can be done: `TRACKER URL`."""

import os
import sys

tracker, server = sys.argv[1:]
if tracker == "wandb":
    import wandb

    run = wandb.init(project="p", mode="online", settings=wandb.Settings(init_timeout=5))
    run.log({"loss": 1})
    if "FETCH" in os.environ:
        run.use_artifact("data:latest").download()
    run.finish()
elif tracker == "comet_ml":
    import comet_ml

    for experiment in (comet_ml.Experiment(project_name="p"), comet_ml.start(project_name="p", online=True)):
        experiment.log_metric("loss", 1)
        experiment.end()
elif tracker == "neptune":
    import neptune

    with neptune.init_run(project="w/p", mode="async") as run:
        run["loss"].append(1)
elif tracker == "swanlab":
    import swanlab

    swanlab.init(project="p", mode="cloud")
    swanlab.log({"loss": 1})
    swanlab.finish()
elif tracker == "clearml":
    import clearml

    clearml.Task.set_offline(False)
    clearml.Task.init(project_name="p", task_name="t").get_logger().report_scalar("loss", "train", 1, 0)
    if "FETCH" in os.environ:
        clearml.Dataset.get(dataset_name="data", dataset_project="p")
elif tracker == "mlflow":
    import mlflow

    mlflow.set_tracking_uri(server)
    mlflow.set_experiment("p")
    with mlflow.start_run():
        mlflow.log_metric("loss", 1)
elif tracker == "trackio":
    import trackio

    trackio.init(project="p", server_url=server)
    trackio.log({"loss": 1})
    trackio.alert("done", webhook_url=server)
    trackio.finish()
else:
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, save_steps=1, push_to_hub=True, hub_model_id="me/model", use_cpu=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.push_to_hub()
    model.push_to_hub("me/other")
