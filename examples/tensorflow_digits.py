"""A TensorFlow loop of one's own, on the UCI digits of E. Alpaydin and C. Kaynak.

roundel run python examples/tensorflow_digits.py
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import roundel.tensorflow as hvd

BATCH = 48  # for all ranks together
TRAINING = 1440  # the other digits are for the test


def shard(rows: slice) -> tuple[tf.Tensor, tf.Tensor]:
    pixels, labels = (part[rows][hvd.rank() :: hvd.size()] for part in load_digits(return_X_y=True))
    return tf.constant(pixels / 16, tf.float32), tf.constant(labels)


def train(epochs: int) -> keras.Model:
    layers = keras.layers.Dense(64, "relu"), keras.layers.Dense(10)
    model = keras.Sequential([keras.Input([64]), *layers])
    optimizer = keras.optimizers.Adam(0.01)
    hvd.broadcast_variables(model.variables, root_rank=0)

    def step(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_mean(losses)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)

    compiled_step = tf.function(step)
    # Every rank must take as many steps as the others.
    batches = tf.data.Dataset.from_tensor_slices(shard(slice(TRAINING))).shuffle(TRAINING).repeat()
    for batch in batches.batch(max(BATCH // hvd.size(), 1)).take(epochs * TRAINING // BATCH):
        compiled_step(*batch)
    return model


def accuracy(model: keras.Model) -> float:
    images, labels = shard(slice(TRAINING, None))
    is_right = hvd.allgather(tf.argmax(model(images), 1) == labels)
    return float(is_right.numpy().mean())


if __name__ == "__main__":
    hvd.init()
    score = accuracy(train(epochs=5))
    if hvd.rank() == 0:
        print(f"test accuracy: {score:.1%}")
