"""The arithmetic of error feedback, in every codec that takes it."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from streamq.codecs import CODECS  # noqa: E402
from streamq.codecs.feedback import joint_columns, rounder_for, takes_feedback  # noqa: E402
from streamq.containers.dtypes import narrow, widen  # noqa: E402
from streamq.methods.gptq.hessian import Hessian, HessianSum, feedback_from, times_inverse  # noqa: E402
from streamq.methods.gptq.rounding import round_with_feedback  # noqa: E402

ROWS, COLUMNS = 21, 512
# Group sizes and activations change nothing in the kernels, and each width compiles its own.
NAMES = [
    name
    for name, codec in CODECS.items()
    if takes_feedback(codec) and not any(size in name for size in ("-g32", "affine-5", "ar-"))
    if not name.startswith("affine") or name.endswith("-g64")
]


def inputs(seed, count=4096, columns=COLUMNS):
    """Correlated, with a few columns far larger than the rest."""
    mixing, random = np.random.default_rng(0), np.random.default_rng(seed)
    basis = mixing.normal(size=(columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    sizes = np.exp(mixing.normal(size=columns) * 0.5)
    return torch.tensor(random.normal(size=(count, columns)) @ basis * sizes).float()


def hessian_of(tokens, sizes=None):
    total = HessianSum(tokens.shape[1], tokens.device)
    for number, some in enumerate(tokens.split(1000)):
        total.add(some, None if sizes is None else sizes.split(1000)[number])
    return total.finish()


@pytest.fixture(scope="module")
def hessian():
    return hessian_of(inputs(1))


def weights(scale=0.05):
    values = np.random.default_rng(2).standard_t(8, ROWS * COLUMNS) * scale
    return narrow(values.astype(np.float32), "BF16")


def bound(name, data):
    codec, peak = CODECS[name], float(abs(widen(data, "BF16")).max())
    scale = codec.global_scale(peak, "BF16") if codec.has_global_scale else None
    return codec.for_matrix(COLUMNS, scale)


def searched(codec, data, feedback):
    parts = codec.empty_parts("BF16", (ROWS, COLUMNS))
    codec.encode_weighted(data, "BF16", parts, feedback.importance)
    return parts


def errors_of(codec, data, parts):
    return (widen(data, "BF16") - codec.decode(parts, "BF16")).reshape(ROWS, COLUMNS)


def test_every_codec_that_quantizes_takes_it():
    assert all(takes_feedback(c) == (c.quantizes and c.encodes) for c in CODECS.values())


@pytest.mark.parametrize("name", NAMES)
def test_outputs_on_other_tokens_err_less_than_with_the_search(name, hessian):
    data = weights()
    codec, other = bound(name, data), inputs(3).numpy()
    feedback = feedback_from(hessian, joint_columns(codec))
    ours, theirs = (
        np.square(other @ errors_of(codec, data, parts).T).sum()
        for parts in (
            round_with_feedback(codec, data, "BF16", feedback),
            searched(codec, data, feedback),
        )
    )
    assert ours < 0.5 * theirs


@pytest.mark.parametrize("name", NAMES)
def test_the_errors_that_are_fed_back_are_those_of_the_stored_bytes(name, hessian):
    data = weights()
    codec = bound(name, data)
    feedback = feedback_from(hessian, joint_columns(codec))
    parts = searched(codec, data, feedback)
    rounder = rounder_for(codec, parts, "BF16", ROWS, feedback.importance)
    lines = np.zeros((COLUMNS, rounder.lanes), np.float32)
    lines[:, :ROWS] = widen(data, "BF16").reshape(ROWS, -1).T[feedback.order]
    errors = lines * np.float32(1.3)  # Some are clipped.
    for run in (slice(0, 256), slice(256, 512)):
        shares = feedback.shares[run, run].contiguous().numpy()
        rounder.round(feedback.order[run], lines[run], shares, errors[run])
    rounder.pack()
    stored = errors_of(codec, data, parts).T[feedback.order]
    np.testing.assert_allclose(errors[:, :ROWS], stored, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_zeros_stay_zeros(name, hessian):
    data = weights()
    data.reshape(ROWS, -1)[3] = 0
    codec = bound(name, data)
    parts = round_with_feedback(codec, data, "BF16", feedback_from(hessian, joint_columns(codec)))
    assert not errors_of(codec, data, parts)[3].any()


def test_it_gives_the_codes_of_the_textbook_algorithm(hessian):
    """Which inverts the Hessian, and updates every later column after each."""
    data, codec = weights(), CODECS["affine-3-g64"]
    feedback = feedback_from(hessian, 1)
    order, parts = feedback.order, round_with_feedback(codec, data, "BF16", feedback)
    damped = hessian.mean.double().numpy().copy()
    np.fill_diagonal(damped, feedback.importance)
    upper = np.linalg.cholesky(np.linalg.inv(damped[order][:, order])).T
    scales, biases = (widen(p, "BF16").reshape(ROWS, -1).repeat(64, 1)[:, order] for p in parts[1:])
    values = widen(data, "BF16").reshape(ROWS, -1)[:, order].astype(np.float64)
    for n in range(COLUMNS):
        codes = np.clip(np.rint((values[:, n] - biases[:, n]) / scales[:, n]), 0, 7)
        error = values[:, n] - (codes * scales[:, n] + biases[:, n])
        values[:, n:] -= np.outer(error / upper[n, n], upper[n, n:])
    same = np.isclose(codec.decode(parts, "BF16").reshape(ROWS, -1)[:, order], values, atol=1e-6)
    assert same.all(axis=1).mean() > 0.9  # One tie may send a row another way.


@pytest.mark.parametrize("columns", [5, 256, 700])
def test_a_hessian_is_the_weighted_mean_of_outer_products(columns):
    tokens, sizes = inputs(4, 2500, columns), torch.linspace(0.1, 2, 2500)
    found, scaled = hessian_of(tokens, sizes), (tokens * sizes[:, None]).double()
    expected = scaled.T @ scaled / sizes.square().sum()
    torch.testing.assert_close(found.mean.double(), expected, atol=1e-4, rtol=1e-4)
    assert 1000 < found.tokens < 2500


def test_columns_may_lie_in_another_order_than_the_hessians(hessian):
    places = np.random.default_rng(5).permutation(COLUMNS)
    moved = Hessian(hessian.mean[places][:, places], hessian.tokens)
    ours, expected = feedback_from(hessian, 16, places), feedback_from(moved, 16)
    assert np.array_equal(ours.order, expected.order) and torch.equal(ours.shares, expected.shares)


@pytest.mark.parametrize("count", [0, 1, 40])
def test_an_expert_with_few_tokens_gains_by_its_layers(count, hessian):
    data, codec, other = weights(), CODECS["affine-3-g64"], inputs(3).numpy()
    own = hessian_of(inputs(6, count))

    def loss(used):
        parts = round_with_feedback(codec, data, "BF16", feedback_from(used, 1))
        return np.square(other @ errors_of(codec, data, parts).T).sum()

    assert loss(own.borrowing_from(hessian)) < 0.6 * loss(own)


@pytest.mark.parametrize("size", [0, 1e-18, 1e15])
def test_inputs_of_any_size_give_a_sound_matrix(size):
    tokens = inputs(7, 100) * size
    tokens[:, ::2] = 0
    data, codec = weights(), CODECS["affine-4-g64"]
    parts = round_with_feedback(codec, data, "BF16", feedback_from(hessian_of(tokens), 1))
    assert np.linalg.norm(errors_of(codec, data, parts)) < 0.2 * np.linalg.norm(widen(data, "BF16"))


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_solving_by_panels(precision, monkeypatch):
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: precision)
    hessian, rows = hessian_of(inputs(8, 1000, 600)), inputs(9, 7, 600)
    damped = hessian.mean.clone()
    damped.diagonal().copy_(hessian.damped_diagonal())
    torch.testing.assert_close(times_inverse(rows, hessian) @ damped, rows, atol=1e-3, rtol=1e-3)
