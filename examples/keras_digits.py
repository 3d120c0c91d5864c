"""Keras's fit() on any back end, on the UCI digits of E. Alpaydin and C. Kaynak.

roundel run python examples/keras_digits.py
KERAS_BACKEND=jax roundel run python examples/keras_digits.py
"""

import keras
from sklearn.datasets import load_digits

import roundel.keras as hvd

BATCH = 48  # for all ranks together
TRAINING = 1440  # the other digits are for the test


def train(epochs: int) -> tuple[keras.Model, float]:
    """Returns the model and its accuracy in the test."""
    pixels, labels = load_digits(return_X_y=True)
    images = pixels.astype("float32") / 16
    own = slice(hvd.rank(), TRAINING, hvd.size())
    own_test = slice(TRAINING + hvd.rank(), None, hvd.size())

    layers = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input([64]), *layers])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        images[own],
        labels[own],
        batch_size=max(BATCH // hvd.size(), 1),
        epochs=epochs,
        verbose=2 if hvd.rank() == 0 else 0,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            keras.callbacks.EarlyStopping("loss", patience=2),  # sees the loss of all ranks
        ],
        validation_data=(images[own_test], labels[own_test]),
    )
    return model, history.history["val_accuracy"][-1]


if __name__ == "__main__":
    hvd.init()
    _, score = train(epochs=5)
    if hvd.rank() == 0:
        print(f"test accuracy: {score:.1%}")
