"""Random nodes of ONNX Runtime's own operators, crossing every attribute, optional input and form that it runs."""

import numpy as np

from tests.rules.samples import MS, Sample


class Draw:
    """Each method that is named after an operator draws one node of it."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def maybe(self, option):
        return self.pick(None, option)

    def sizes(self, count, low=1, high=4):
        return self.random.integers(low, high + 1, count).tolist()

    def x(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def below(self, limit, *shape, dtype=np.int32):
        return np.asarray(self.random.integers(0, limit, shape), dtype)

    def node(self, op, inputs, outputs=1, domain=MS, unchecked=(), always_static=(), **attributes):
        given = {name: value for name, value in attributes.items() if value is not None}
        return Sample(
            op, inputs, given, outputs, domain=domain, unchecked=unchecked, always_static=always_static, needs_rank=True
        )

    def _tensor(self):
        return self.x(*self.sizes(self.pick(1, 2, 3, 4)))

    def Gelu(self):
        return self.node("Gelu", [self._tensor()])

    def BiasGelu(self):
        x = self._tensor()
        return self.node("BiasGelu", [x, self.x(x.shape[-1])])

    def FastGelu(self):
        x = self._tensor()
        return self.node("FastGelu", [x, self.maybe(self.x(x.shape[-1]))])

    def QuickGelu(self):
        return self.node("QuickGelu", [self._tensor()], alpha=self.pick(None, 1.0, 0.0, -0.7))

    def _skip(self, op, optional_count):
        shape = (*self.sizes(self.pick(1, 2, 2)), self.pick(3, 5, 8))
        skip = self.pick(shape, shape[1:], (1, *shape[1:])) if len(shape) == 3 else shape
        inputs = [self.x(*shape), self.x(*skip), self.x(shape[-1])]
        inputs += [self.maybe(self.x(shape[-1])) for _ in range(optional_count)]
        outputs, unchecked = self.pick((1, ()), (4, ()), (4, (1, 2)))
        return self.node(op, inputs, outputs, unchecked=unchecked, epsilon=self.maybe(0.3))

    def SkipLayerNormalization(self):
        return self._skip("SkipLayerNormalization", 2)

    def SkipSimplifiedLayerNormalization(self):
        return self._skip("SkipSimplifiedLayerNormalization", 1)

    def SimplifiedLayerNormalization(self):
        shape = (*self.sizes(self.pick(0, 1, 2)), self.pick(3, 5))
        axis = self.pick(None, *range(-len(shape), len(shape)))
        scale = self.pick(shape[-1 if axis is None else axis :], [self.pick(1, size) for size in shape], shape[-1:])
        attributes = {"axis": axis, "epsilon": self.maybe(0.3), "stash_type": self.maybe(1)}
        inputs = [self.x(*shape), self.x(*scale)]
        return self.node("SimplifiedLayerNormalization", inputs, self.pick(1, 2), domain="", **attributes)

    def EmbedLayerNormalization(self):
        (batch, length), width = self.sizes(2), self.pick(3, 6)
        segments = self.maybe(self.x(2, width))
        inputs = [
            self.below(5, batch, length),
            None if segments is None else self.maybe(self.below(2, batch, length)),
            *(self.x(5, width), self.x(6, width), segments, self.x(width), self.x(width)),
            self.maybe(self.below(2, batch, length)),
            self.maybe(self.below(6, self.pick(1, batch), length)),
        ]
        attributes = {"epsilon": self.maybe(0.3), "mask_index_type": self.maybe(1)}
        return self.node("EmbedLayerNormalization", inputs, self.pick(2, 3), always_static=range(2, 7), **attributes)

    def FusedMatMul(self):
        (rows, depth, columns), batch = self.sizes(3), self.sizes(self.pick(0, 1, 2), high=3)
        moves_batch, operands, attributes = bool(batch) and self.pick(False, True), [], {}
        for letter, matrix in (("A", [rows, depth]), ("B", [depth, columns])):
            flipped = attributes[f"trans{letter}"] = self.pick(None, 0, 1, 1)
            moved = attributes[f"transBatch{letter}"] = self.pick(None, 0, int(moves_batch), int(moves_batch))
            first, last = matrix[::-1] if flipped else matrix
            own = [self.pick(1, size, size) for size in batch[0 if moves_batch else self.pick(0, 0, 1) :]]
            shape = [first, *own, last] if moved else [*own, first, last]
            may_be_vector = not moves_batch and (letter == "A" or not attributes["transA"] or 1 in (rows, depth))
            operands.append(self.x(*(self.pick(shape, shape, [depth]) if may_be_vector else shape)))
        return self.node("FusedMatMul", operands, alpha=self.pick(None, 1.0, -0.6), **attributes)

    def FusedGemm(self):
        (rows, depth, columns), flip_a, flip_b = self.sizes(3), self.pick(None, 0, 1), self.pick(None, 0, 1)
        inputs = [
            self.x(*((depth, rows) if flip_a else (rows, depth))),
            self.x(*((columns, depth) if flip_b else (depth, columns))),
            self.maybe(self.x(*self.pick((), (columns,), (rows, 1), (1, columns), (rows, columns)))),
        ]
        activation, parameters = self.pick(
            *((name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
            ("LeakyRelu", {"activation_alpha": 0.3}),
            ("Elu", {"activation_alpha": 0.7}),
            ("Selu", {"activation_alpha": 1.2, "activation_gamma": 0.8}),
            ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
        )
        scales = {"alpha": self.maybe(0.5), "beta": self.pick(None, 0.0, -1.5)}
        return self.node(
            "FusedGemm", inputs, transA=flip_a, transB=flip_b, activation=activation, **scales, **parameters
        )

    def FusedConv(self):
        rank, groups, auto_pad = self.pick(1, 2, 2, 3), self.pick(1, 2), self.pick(None, "VALID", "SAME_LOWER")
        image, kernel, strides = self.sizes(rank, 5, 6), self.sizes(rank, high=3), self.sizes(rank, high=2)
        pads = None if auto_pad else self.maybe(self.sizes(2 * rank, 0, 1))
        dilations = None if auto_pad else self.maybe(self.sizes(rank, high=2))
        reach = (np.array(kernel) - 1) * (dilations or 1) * (auto_pad != "SAME_LOWER")
        windows = (np.reshape(pads or [0] * 2 * rank, (2, rank)).sum(0) + image - reach - 1) // strides + 1
        inputs = [self.x(2, 2 * groups, *image), self.x(3 * groups, 2, *kernel) / 4]
        inputs += [self.maybe(self.x(3 * groups)), self.maybe(self.x(2, 3 * groups, *windows))]
        activation, parameters = self.pick(
            *((name, None) for name in (None, "Relu", "Tanh", "Sigmoid")),
            *(("LeakyRelu", [0.3]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])),
        )
        geometry = {"auto_pad": auto_pad, "pads": pads, "dilations": dilations, "kernel_shape": self.maybe(kernel)}
        return self.node(
            "FusedConv",
            inputs,
            group=groups,
            strides=strides,
            activation=activation,
            activation_params=parameters,
            **geometry,
        )

    def RotaryEmbedding(self):
        batch, heads, length, half = self.sizes(4)
        turning = self.pick(None, 0, *range(2, 2 * half + 1, 2))
        width = self.pick(half, turning // 2) if turning else half
        x = self.pick(self.x(batch, heads, length, 2 * half), self.x(batch, length, heads * 2 * half))
        places = self.pick(*(self.below(4, *shape, dtype=np.int64) for shape in ((), (1,), (batch, length))))
        return self.node(
            "RotaryEmbedding",
            [x, places, self.x(8, width), self.x(8, width)],
            rotary_embedding_dim=turning,
            num_heads=heads if turning else self.pick(None, 0, heads),
            interleaved=self.pick(None, 0, 1, 1, 2),
            scale=self.maybe(1.0),
            is_packed_batching=self.maybe(0),
        )

    def MatMulNBits(self):
        bits, block, width = self.pick(None, 2, 4, 8), self.pick(16, 32), self.pick(1, 2, 5)
        depth, field = self.pick(block, 2 * block, 2 * block + 8, 3 * block - 3, 7), bits or 4
        blocks = -(-depth // block)

        def per_block(table):
            return self.pick(table, table.ravel())

        scales = per_block(self.random.uniform(0.5, 2, (width, blocks)).astype(np.float32) / 2**field)
        packed = self.below(256, width, -(-blocks * field // 8), dtype=np.uint8)
        zero_points = self.pick(None, per_block(packed), per_block(self.x(width, blocks)) if field < 8 else None)
        groups = self.maybe(self.below(blocks, depth)) if field == 4 else None
        inputs = [
            self.x(*self.sizes(self.pick(0, 1, 2), high=3), depth),
            self.below(256, width, blocks, block * field // 8, dtype=np.uint8),
            *(scales, zero_points, groups, self.maybe(self.x(width))),
        ]
        sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
        settings = {"accuracy_level": self.pick(None, 0, 1), "weight_prepacked": self.maybe(0)}
        return self.node("MatMulNBits", inputs, always_static=(5,), **sizes, **settings)

    def _masking(self, batch, heads, queries, keys, with_starts):
        """A mask, a bias, and the attributes that both kinds of attention have."""
        ends, starts = self.below(keys, batch) + 1, self.below(keys, batch)
        offsets = [np.arange(batch + 1, dtype=np.int32) * count for count in (queries, keys)]
        masks = [
            ends,
            np.concatenate([ends, *offsets]),
            self.below(2, batch, keys),
            self.below(2, batch, queries, keys),
        ]
        mask = self.pick(None, *masks, np.concatenate([ends, starts]) if with_starts else None)
        # The default filter leaves float32 too few digits where it hides all that a query could see.
        filter_value = self.pick(None, -3.0, -30.0)
        if filter_value is None and mask is not None:
            mask = ends if mask.ndim == 1 else mask | (np.arange(keys) == 0)
        attributes = {
            "num_heads": heads,
            "scale": self.pick(None, 0.0, 0.4),
            "unidirectional": self.pick(None, 0, 1, 1, 1, 2),
            "mask_filter_value": filter_value,
        }
        return mask, self.maybe(self.x(self.pick(1, batch), self.pick(1, heads), queries, keys)), attributes

    def Attention(self):
        (batch, heads, size), (length, width) = self.sizes(3, high=3), self.sizes(2)
        past = self.pick(None, None, 0, 2)
        outputs = self.pick(1, 2) if past is None else 2
        value_size = size if outputs == 2 else self.pick(size, size + 1)
        hidden = [heads * size, heads * size, heads * value_size]
        mask, bias, attributes = self._masking(batch, heads, length, length + (past or 0), with_starts=True)
        inputs = [self.x(batch, length, width), self.x(width, sum(hidden)) / 2, self.maybe(self.x(sum(hidden))), mask]
        inputs += [None, bias] if past is None else [self.x(2, batch, heads, past, size), None]
        return self.node(
            "Attention",
            [*inputs, self.maybe(np.array([1], np.int32))],
            outputs,
            qkv_hidden_sizes=self.maybe(hidden) if value_size == size else hidden,
            do_rotary=self.maybe(0),
            rotary_embedding_dim=self.maybe(32),
            past_present_share_buffer=self.maybe(0),
            **attributes,
        )

    def MultiHeadAttention(self):
        (batch, heads, size), (queries, keys) = self.sizes(3, high=3), self.sizes(2, high=5)
        past = self.pick(None, None, 0, 2)
        outputs, total, is_cached = 3 if past else self.pick(1, 3), keys + (past or 0), self.pick(False, False, True)
        value_size = self.pick(size, size + 1) if past is None and not is_cached else size
        mask, bias, attributes = self._masking(batch, heads, queries, total, with_starts=False)
        inputs = [
            self.x(batch, queries, heads * size),
            *(self.x(batch, *((heads, keys, n) if is_cached else (keys, heads * n))) for n in (size, value_size)),
            *(self.maybe(self.x(heads * (2 * size + value_size))), mask, bias),
            *(None if past is None else self.x(batch, heads, past, size) for _ in range(2)),
            *(None, self.pick(None, None, np.zeros((batch, 1, total), np.int32))),
        ]
        return self.node("MultiHeadAttention", inputs, outputs, **attributes)

    def GroupQueryAttention(self):
        (groups, members, length), size, past = self.sizes(3, high=3), 16, self.pick(0, 0, 2)
        batch, heads, total, turns = (
            1 if past else self.pick(1, 2),
            groups * members,
            past + length,
            self.pick(None, 0, 1, 1),
        )
        parts = [self.x(batch, length, count * size) / 2 for count in (heads, groups, groups)]
        parts = self.pick(parts, [np.concatenate(parts, 2), None, None])
        lengths = np.full(batch, total - 1, np.int32), np.array(total, np.int32)
        inputs = [*parts, *(self.x(batch, groups, past, size) / 2 for _ in range(2)), *lengths]
        inputs += [self.x(total, size // 2) if turns else None for _ in range(2)]
        inputs += [None, self.maybe(self.x(1, self.pick(1, heads), length, total)), self.maybe(self.x(heads))]
        return self.node(
            "GroupQueryAttention",
            inputs,
            3,
            num_heads=heads,
            kv_num_heads=groups,
            scale=self.maybe(0.4),
            softcap=self.pick(None, 0.0, 0.7),
            local_window_size=self.pick(None, -1, 1, 2),
            do_rotary=turns,
            rotary_interleaved=self.maybe(1),
            smooth_softmax=self.pick(None, 0, 1),
            causal=self.maybe(1),
            qk_output=self.maybe(0),
            sliding_window_cache=self.maybe(0),
        )

    def GatherBlockQuantized(self):
        (rows, blocks), bits, block = self.sizes(2), self.pick(None, 2, 4, 8), self.pick(16, 32)
        blocks = 1 if bits == 2 else blocks  # the schema knows packed zero points only at 4 bits
        table = self.below(256, rows, blocks * block * (bits or 4) // 8, dtype=np.uint8)
        zero_points = self.maybe(self.below(256, rows, -(-blocks * (bits or 4) // 8), dtype=np.uint8))
        inputs = [
            table,
            self.below(rows, *self.sizes(self.pick(1, 2)), dtype=np.int64),
            self.x(rows, blocks) / 9,
            zero_points,
        ]
        axes = {"gather_axis": self.maybe(0), "quantize_axis": self.maybe(1)}
        return self.node("GatherBlockQuantized", inputs, always_static=(0, 2, 3), bits=bits, block_size=block, **axes)


def drawn(op_type, seed):
    return getattr(Draw(seed), op_type)()
