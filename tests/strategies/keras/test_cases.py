"""Run by `test_back_ends.py`, once for each back end."""

import os

import numpy as np
import pytest

if "RUN_KERAS_CASES" not in os.environ:
    pytest.skip("test_back_ends.py runs these in a process for each back end", allow_module_level=True)

import keras
import torch
from keras import layers, ops

from benchmarks import yardstick
from ckptwrap import CheckpointError, ReplayError
from ckptwrap.strategies.layers.checkpointer import GradientCheckpointer

ON_TF = keras.backend.backend() == "tensorflow"
if ON_TF:
    import tensorflow as tf

X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
TOKENS = np.random.default_rng(0).integers(0, 5, size=(4, 3))
CALLS = []


class Spy(layers.Layer):
    supports_masking = True

    def call(self, x):
        CALLS.append(self.name)
        return ops.tanh(x)


class Noise(layers.Layer):
    def call(self, x):  # from Keras's global generator
        return x * keras.random.normal(ops.shape(x))

    def compute_output_shape(self, shape):
        return shape


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = [layers.Dense(8), layers.BatchNormalization(), Spy(), layers.Dropout(0.3, seed=1)]

    def build(self, shape):
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        y = x
        for part in self.parts:
            y = part(y)
        return x + y


class Stack(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def flat(dtype=None):
    kinds = (lambda **k: layers.Dense(8, **k), layers.BatchNormalization, Spy, lambda **k: layers.Dropout(0.3, **k))
    return keras.Sequential([keras.Input((8,)), *(kind(dtype=dtype) for _ in range(3) for kind in kinds)])


def residual():
    x = inputs = keras.Input((8,))
    shared, frozen = layers.BatchNormalization(), layers.Dense(8, trainable=False)
    for _ in range(3):
        x = x + Noise()(Spy()(shared(layers.Dense(8, activity_regularizer="l2")(frozen(x)))))
    return keras.Model(inputs, x)


def subclassed():
    model = Stack([Block(name=f"block{index}") for index in range(4)])
    model(X)
    return model


def masked():
    parts = [layers.Embedding(5, 8, mask_zero=True), Spy(), layers.Dense(8), layers.Dropout(0.3)]
    parts += [layers.GlobalAveragePooling1D(), Spy()]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *parts])


def pair(build, strategy="sqrt_n", **options):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(build())
    assert GradientCheckpointer(strategy).apply_checkpointing(models[1], **options) is models[1]
    return models


def loss_of(model, x, training=True):
    return ops.sum(ops.square(ops.cast(model(x, training=training), "float32"))) + sum(model.losses)


def gradients(model, x, training=True):
    if not ON_TF:
        weights = [weight.value for weight in model.trainable_weights]
        return torch.autograd.grad(loss_of(model, x, training), weights)
    with tf.GradientTape() as tape:
        loss = loss_of(model, x, training)
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, model.trainable_weights)]


def two_steps(model, x):
    keras.utils.set_random_seed(1)
    CALLS.clear()
    found = [ops.convert_to_numpy(gradient) for _ in range(2) for gradient in gradients(model, x)]
    return [*found, *(variable.numpy() for variable in model.variables)], len(CALLS)


def assert_same(found, expected, tolerance=0.0):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("build", "strategy", "x"),
    [
        (flat, "sqrt_n", X),
        (lambda: flat("mixed_bfloat16"), "uniform", X),
        (residual, "sqrt_n", X),
        (subclassed, "uniform", X),
        (masked, "sqrt_n", np.where(np.arange(3) == 0, 1, TOKENS)),
    ],
    ids=["flat", "mixed", "residual", "subclassed", "masked"],
)
def test_gradients_masks_and_statistics_are_the_unwrapped_ones(build, strategy, x):
    (expected, forwards), (found, calls) = (two_steps(model, x) for model in pair(build, strategy))
    assert calls == 2 * forwards
    # A tape sums the gradients of a tensor with three or more readers in another order.
    assert_same(found, expected, 1e-5 if ON_TF and build is residual else 0)


def test_nothing_is_replayed_outside_training():
    _, model = pair(flat)
    CALLS.clear()
    gradients(model, X, training=False)
    assert len(CALLS) == 3


def test_names_choose_layers_and_replace_the_earlier_choice():
    plain, model = pair(subclassed)
    GradientCheckpointer().apply_checkpointing(model, ["block1"])
    (expected, forwards), (found, calls) = two_steps(plain, X), two_steps(model, X)
    assert calls == forwards + 2
    assert_same(found, expected)
    with pytest.raises(ValueError, match="Did you mean 'block"):
        GradientCheckpointer().apply_checkpointing(model, ["block9"])


def test_segments_list_the_leaves_and_can_be_applied():
    model = flat()
    segments = GradientCheckpointer.create_checkpoint_segments(model)
    assert [name for segment in segments for name in segment] == [layer.name for layer in model.layers]
    assert list(map(len, segments)) == [4, 4, 4]
    GradientCheckpointer().apply_checkpointing(model, segments[1])
    assert two_steps(model, X)[1] == 2 * (3 + 1)


@pytest.mark.parametrize("jit", [False, True] if ON_TF else [False])
def test_fit_trains_to_the_same_weights_and_the_model_saves(jit, tmp_path):
    results = []
    for model in pair(flat):
        start = model.get_weights()[0]
        model.compile("sgd", "mse", jit_compile=jit)
        keras.utils.set_random_seed(1)
        CALLS.clear()
        model.fit(X, X, batch_size=8, epochs=2, shuffle=False, verbose=0)
        results.append((model.get_weights(), len(CALLS)))
    assert results[1][1] > results[0][1]
    assert not np.array_equal(start, model.get_weights()[0])
    assert_same(results[1][0], results[0][0], 1e-5 if ON_TF else 0)  # a graph's kernels are fused differently
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Spy": Spy})
    assert_same(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize("as_graph", [False, True] if ON_TF else [False])
def test_memory_falls(as_graph):
    x = ops.ones((4096, 32))

    def peak(model):
        if not ON_TF:
            return yardstick.peak_of(lambda: gradients(model, x))
        step = tf.function(gradients, autograph=False) if as_graph else gradients
        step(model, x)
        tf.config.experimental.reset_memory_stats("CPU:0")
        start = tf.config.experimental.get_memory_info("CPU:0")["current"]
        step(model, x)
        return tf.config.experimental.get_memory_info("CPU:0")["peak"] - start

    plain, wrapped = pair(
        lambda: keras.Sequential([keras.Input((32,)), *(layers.Dense(32, "tanh") for _ in range(64))])
    )
    before, after = peak(plain), peak(wrapped)
    assert 0 < after < 0.35 * before


def test_what_cannot_be_made_right_is_refused_by_name():
    apply = GradientCheckpointer().apply_checkpointing
    with pytest.raises(ValueError, match="not built"):
        apply(keras.Sequential([layers.Dense(2)]))
    with pytest.raises(ValueError, match="SELECTIVE"):
        GradientCheckpointer("selective").apply_checkpointing(flat())
    with pytest.raises(ValueError, match="SpectralNormalization"):
        apply(keras.Sequential([keras.Input((8,)), layers.SpectralNormalization(layers.Dense(2))]))
    with keras.RematScope():
        model = keras.Sequential([keras.Input((8,)), layers.Dense(2)])
    with pytest.raises(ValueError, match="RematScope"):
        apply(model)
    model = Stack([layers.Dense(8), layers.Dense(8)])
    model(X)
    with pytest.raises(ValueError, match="saves nothing"):
        apply(model)


def around(function):
    parts = [layers.Dense(8), layers.Lambda(function, output_shape=(8,), name="odd")]
    return GradientCheckpointer().apply_checkpointing(keras.Sequential([keras.Input((8,)), *parts]))


def test_assigning_to_a_trainable_weight_is_refused():
    weight = keras.Variable(1.0, name="gain")
    with pytest.raises(CheckpointError, match="trainable weight 'gain'"):
        gradients(around(lambda x: x * weight.assign(2.0)), X)


if ON_TF:

    def test_state_that_keras_does_not_know_is_refused():
        with pytest.raises(CheckpointError, match="RandomUniform"):
            gradients(around(lambda x: tf.nn.dropout(x, 0.5)), X)
        gain = tf.Variable(1.0, name="gain")
        with pytest.raises(CheckpointError, match="gain"):
            gradients(around(lambda x: x * gain), X)
        with tf.GradientTape(), pytest.raises(CheckpointError, match="not among its arguments"):
            doubled = gain * 2
            around(lambda x: x * doubled)(X, training=True)

else:

    def test_a_weight_changed_before_backward_is_an_error():
        _, model = pair(flat)
        loss = loss_of(model, X)
        model.layers[0].kernel.assign(np.zeros((8, 8)))
        with pytest.raises(ReplayError, match="kernel"):
            loss.backward()

    def test_a_torch_module_inside_updates_its_statistics_once():
        def build():
            norm = layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8), output_shape=(None, 8))
            return keras.Sequential([keras.Input((8,)), layers.Dense(8), norm, Spy()])

        plain, model = pair(build)
        (expected, forwards), (found, calls) = two_steps(plain, X), two_steps(model, X)
        assert calls == 2 * forwards
        assert_same(found, expected)
        torch.testing.assert_close(model.layers[1].module.state_dict(), plain.layers[1].module.state_dict())
