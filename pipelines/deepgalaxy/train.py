"""Trains a small classifier to tell the stage of a galaxy merger, with Keras."""

import argparse
from pathlib import Path

import keras

from dali_cosmo import Samples
from dali_cosmo.tensorflow import Loader


def make_model(num_classes: int) -> keras.Model:
    return keras.Sequential(
        [
            *(keras.layers.Conv2D(n, 3, strides=2, activation="relu") for n in (8, 16, 32)),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(num_classes, activation="softmax"),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default=Path(__file__).parent / "spec.yaml")
    parser.add_argument("--label", default="time", choices=["time", "size", "mass", "camera"])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    train = Loader(args.spec, args.batch_size, outputs=["image", args.label])
    val = Loader(args.spec, args.batch_size, outputs=["image", args.label], split="val")
    batches = train.dataset()  # before the model, so that TensorFlow leaves DALI some GPU memory
    model = make_model(Samples(args.spec).num_classes(args.label))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        batches,
        steps_per_epoch=len(train),
        epochs=args.epochs,
        shuffle=False,
        validation_data=val.dataset(),
        verbose=2,
    )


if __name__ == "__main__":
    main()
