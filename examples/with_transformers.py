"""The Hugging Face Trainer, with its trackers, its stop and its checkpoints from frameworks.yaml."""

import os
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import transformers
from digits_data import small_split

from resultbus.training import start

train_images, val_images, train_labels, val_labels = small_split()
train, val = (
    [{"pixel_values": image.reshape(1, 8, 8), "labels": label} for image, label in zip(images, labels, strict=True)]
    for images, labels in [(train_images, train_labels), (val_images, val_labels)]
)
transformers.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes)

with start(Path(__file__).with_name("frameworks.yaml"), {"monitor": {"metric": "eval_loss", "mode": "min"}}) as run:
    arguments = transformers.TrainingArguments(
        str(run.dir / "trainer"),
        num_train_epochs=200,
        learning_rate=0.01,
        per_device_train_batch_size=50,
        eval_strategy="epoch",
        save_strategy="no",
    )
    callback = run.callback("transformers")
    model = transformers.ViTForImageClassification(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=val, callbacks=[callback])
    trainer.train(resume_from_checkpoint=callback.resume_path)
    run.restore("best")
