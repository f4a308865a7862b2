import keras
import numpy as np
import torch._dynamo  # Imported once for all jobs.

from conformance.subject import Subject
from resultbus.callbacks import KerasCallback

INPUTS = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)
TARGETS = INPUTS[:, ::-1] * 0.5


class Wide(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.hidden, self.dropout, self.out = (
            keras.layers.Dense(width),
            keras.layers.Dropout(0.3, seed=1),
            keras.layers.Dense(2),
        )

    def call(self, inputs, training=False):
        return self.out(self.dropout(self.hidden(inputs), training=training))


class Keras(Subject):
    score_key = "val_score"
    loss_keys = ("loss", "val_loss")

    def build(self, shape, seed):
        # A dropout layer draws its seed when it is built. That is no weight, so it is the same for every `seed`.
        keras.utils.set_random_seed(0)
        if shape == "subclass":
            model = Wide(width=5)
            model(INPUTS)
        else:
            first, inputs = keras.layers.Dense(2, "tanh"), keras.Input((2,))
            second = first if shape == "tied" else keras.layers.Dense(2)
            model = keras.Model(inputs, second(keras.layers.Dropout(0.3)(first(inputs))))
            if shape == "lora":
                first.enable_lora(1)
        random = np.random.default_rng(seed)
        model.set_weights([random.normal(size=weights.shape) for weights in model.get_weights()])
        return model

    def weights(self, model):
        return [weights.copy() for weights in model.get_weights()]

    def evaluate(self, model):
        return float(keras.losses.huber(TARGETS, model.predict(INPUTS, verbose=0)).mean())

    def own_best(self, model):
        return self.weights(model)

    def train(self, run, model, script):
        fit = self._compile(model, script)
        run.register(torch=torch)  # On this backend, a dropout layer without a seed draws from torch's generator.
        callback = run.callback("keras")
        if callback.resume_path:
            model.optimizer.build(model.trainable_variables)
            model.load_weights(callback.resume_path)
        fit(callback, run.resumed_step)
        return model

    def train_in_one_line(self, config, model, script):
        self._compile(model, script)(KerasCallback(config), 0)

    def _compile(self, model, script):
        factor = [1.0]

        class Scripted(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs):
                factor[0] = np.nan if script.is_nan(epoch + 1) else 1.0
                self.is_first_epoch = epoch == 0

            def on_train_batch_begin(self, batch, logs=None):
                if self.is_first_epoch and batch == 0:  # By now `from_checkpoint` has loaded the generator.
                    torch.manual_seed(0)

            def on_epoch_end(self, epoch, logs):
                script.epoch_trained(epoch + 1, SUBJECT.weights(model))
                logs["val_score"] = script.scores[epoch]

        optimizer = keras.optimizers.Adam(script.learning_rate, use_ema=script.averaging, ema_momentum=0.5)
        model.compile(optimizer, lambda a, b: keras.losses.huber(a, b) * factor[0])
        theirs = [keras.callbacks.SwapEMAWeights()] if script.averaging else []
        if script.plateau:
            theirs.append(keras.callbacks.ReduceLROnPlateau("val_score", factor=0.5, patience=2, mode="min"))
        if patience := script.own_stopper:
            theirs.append(
                keras.callbacks.EarlyStopping("val_score", 0, patience, mode="min", restore_best_weights=True)
            )
        return lambda callback, epochs_done: model.fit(
            INPUTS,
            TARGETS,
            batch_size=4,
            shuffle=False,  # Keras's order depends on the number of epochs since `fit` was called.
            epochs=len(script.scores),
            initial_epoch=epochs_done,
            validation_data=(INPUTS, TARGETS),
            callbacks=[Scripted(), callback, *theirs],
        )


SUBJECT = Keras()
