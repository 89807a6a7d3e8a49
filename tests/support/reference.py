"""The oracle: plain NumPy, written from the formats' definitions and not from pyembed."""

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = {"fp32": np.dtype("f4"), "fp16": np.dtype("f2"), "bf16": BF16}
INT_BITS = {"int8": 8, "int4": 4, "int2": 2}
FORMATS = [*FLOAT_DTYPES, "fp8", *INT_BITS]
KINDS = [(f, "torch") for f in FORMATS] + [(f, "tbe") for f in INT_BITS]


def fp8_values(exponent_bits=4, exponent_bias=7):
    mantissa_bits = 7 - exponent_bits
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits
    positive = np.where(exponent == 0, 2 * fraction, 1 + fraction) * 2.0 ** (
        exponent - exponent_bias
    )
    return np.concatenate([positive, -positive])


def params_dtype(fmt, layout):
    return np.dtype("f4" if (fmt, layout) == ("int8", "torch") else "f2")


def split_row(packed, fmt, layout, dim):
    """Codes, scale and bias of integer rows, as float64."""
    bits, dtype = INT_BITS[fmt], params_dtype(fmt, layout)
    code_bytes, size = -(-dim * bits // 8), 2 * dtype.itemsize
    params = packed[:, :size] if layout == "tbe" else packed[:, code_bytes : code_bytes + size]
    raw = packed[:, size : size + code_bytes] if layout == "tbe" else packed[:, :code_bytes]
    codes = (raw[:, :, None] >> np.arange(0, 8, bits)) & (2**bits - 1)
    params = np.ascontiguousarray(params).view(dtype).astype(np.float64)
    codes = codes.reshape(len(packed), code_bytes * 8 // bits)[:, :dim]
    return codes.astype(np.float64), params[:, :1], params[:, 1:]


def decode(table):
    """The values of a Table or a float array, as float64."""
    if isinstance(table, np.ndarray):
        return table.astype(np.float64)
    packed, dim = table.packed, table.shape[1]
    if table.format in FLOAT_DTYPES:
        dtype = FLOAT_DTYPES[table.format]
        with np.errstate(invalid="ignore"):
            return np.ascontiguousarray(packed[:, : dim * dtype.itemsize]).view(dtype).astype("f8")
    if table.format == "fp8":
        return fp8_values(table.exponent_bits, table.exponent_bias)[packed[:, :dim]]
    codes, scale, bias = split_row(packed, table.format, table.layout, dim)
    return codes * scale + bias


def encode_fp8(matrix, exponent_bits=4, exponent_bias=7):
    values = fp8_values(exponent_bits, exponent_bias)[:128]
    magnitude = np.abs(matrix).astype(np.float64)
    above = np.clip(np.searchsorted(values, magnitude), 1, 127)
    gap = (values[above] - magnitude) - (magnitude - values[above - 1])
    # A tie goes to the even multiple of the spacing.
    above_is_even = values[above] / (values[above] - values[above - 1]) % 2 == 0
    codes = np.where((gap < 0) | ((gap == 0) & above_is_even), above, above - 1)
    return (codes + 128 * np.signbit(matrix)).astype(np.uint8)


def encode(matrix, fmt, layout="torch"):
    """The min-max bytes."""
    x = matrix.astype(np.float32)
    if fmt in FLOAT_DTYPES:
        return np.ascontiguousarray(x.astype(FLOAT_DTYPES[fmt])).view(np.uint8)
    if fmt == "fp8":
        return encode_fp8(x)
    bits, f4 = INT_BITS[fmt], np.float32
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    if bits == 8:
        bias, scale = low, (high - low) / f4(255)
        codes = np.rint((x - low) * (f4(255) / (high - low + f4(1e-8))))
    else:
        bias = low.astype("f2").astype(f4)
        scale = ((high - bias) / f4(2**bits - 1)).astype("f2").astype(f4)
        scale[scale == 0] = 1
        codes = np.clip(np.rint((x - bias) * (f4(1) / scale)), 0, 2**bits - 1)
    per_byte = 8 // bits
    codes = np.pad(codes.astype(np.int64), [(0, 0), (0, -x.shape[1] % per_byte)])
    raw = (
        (codes.reshape(len(x), codes.shape[1] // per_byte, per_byte) << np.arange(0, 8, bits))
        .sum(2)
        .astype(np.uint8)
    )
    params = np.hstack([scale, bias]).astype(params_dtype(fmt, layout)).view(np.uint8)
    return np.hstack([params, raw] if layout == "tbe" else [raw, params])


def pool(values, ids, offsets, mode, weights=None, padding=None):
    """Offsets are closed. The id -1 adds nothing but counts in a mean; padding does neither."""
    result = np.zeros((len(offsets) - 1, values.shape[1]))
    for bag in range(len(result)):
        counted = [at for at in range(offsets[bag], offsets[bag + 1]) if ids[at] != padding]
        used = [at for at in counted if ids[at] != -1]
        rows = [values[ids[at]] * (1 if weights is None else float(weights[at])) for at in used]
        if rows:
            result[bag] = np.max(rows, 0) if mode == "max" else np.sum(rows, 0)
            result[bag] /= len(counted) if mode == "mean" else 1
    return result


def assert_pooled(actual, table, ids, offsets, mode, weights=None, padding=None):
    """Holds a result to the documented error bound."""
    values = decode(table)
    expected = pool(values, ids, offsets, mode, weights, padding)
    sizes = np.abs(values)
    if getattr(table, "format", None) in INT_BITS:
        _, scale, bias = split_row(table.packed, table.format, table.layout, table.shape[1])
        sizes = sizes * 0 + np.abs(scale) * (2 ** INT_BITS[table.format] - 1) + np.abs(bias)
    size = pool(sizes, ids, offsets, mode, None if weights is None else np.abs(weights), padding)
    unit = 2.0 ** (-53 if getattr(table, "dtype", None) == np.float64 else -24)
    info = ml_dtypes.finfo(actual.dtype)
    bound = size * unit * 2 * (np.diff(offsets)[:, None] + 4)
    bound += (np.abs(expected) + bound) * float(info.eps) / 2 + float(info.smallest_subnormal)
    assert actual.shape == expected.shape
    wrong = ~(np.abs(actual.astype(np.float64) - expected) <= bound)
    assert not wrong.any(), (np.argwhere(wrong)[:3], actual[wrong][:3], expected[wrong][:3])


def sequence(values, ids):
    ids = np.asarray(ids, np.int64)
    return np.vstack([values, np.zeros(values.shape[1])])[ids]


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def reorder(lengths, values, candidates, broadcast):
    """Lengths and values in feature-major order; broadcast has a flag for each feature."""
    starts = iter(offsets_of(lengths))
    segments = iter([values[a : a + n] for a, n in zip(starts, lengths, strict=False)])
    features = [[] for _ in broadcast]
    for count in candidates:
        for feature, shared in zip(features, broadcast, strict=True):
            feature += (
                [next(segments)] * count if shared else [next(segments) for _ in range(count)]
            )
    ordered = [segment for feature in features for segment in feature]
    return np.array([len(s) for s in ordered], np.int64), np.concatenate([values[:0], *ordered])


def gather(source, dim, index):
    position = list(np.indices(index.shape))
    position[dim] = index
    return source[tuple(position)]
