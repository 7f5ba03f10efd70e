"""Secure aggregation: the double masking of Bonawitz et al. (2017), without its secret sharing.

1. Train. Each client stores its update, and advertises a fresh exchange key that it signs with its site key.
2. Mask. Each client receives all advertisements and weights. To its weighted and quantized update it adds one pairwise
   mask per peer, which that peer subtracts, and one self mask.
3. Unmask. Once all masked updates have arrived, each client reveals its self mask's key, and the server has the sum.

The paper recovers from a dropout; here the round is repeated. A masked update that arrives late stays hidden, since the
self masks of its attempt are never revealed.
"""

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from safetensors import SafetensorError

from fedseg.algorithms.aggregation import BUFFERS, Aggregator, list_summed_groups
from fedseg.algorithms.base import DELTA, Algorithm
from fedseg.errors import FedsegError
from fedseg.federation import keys
from fedseg.federation.context import RunContext
from fedseg.federation.messages import (
    INVALID_REPLY,
    MIN_EXPONENT,
    ErrorReply,
    KeyAdvertisement,
    MaskReply,
    MaskRequest,
    Participant,
    TrainReply,
    TrainRequest,
    UnmaskReply,
    UnmaskRequest,
    format_client_failure,
)
from fedseg.federation.store import ClientTensorStore, TensorStore
from fedseg.federation.updates import InvalidUpdateError, ModelSchema
from fedseg.support.logging import log
from fedseg.tensors import Groups, Tensors, count_bytes, get_tensor_specs, join_groups, split_groups

if TYPE_CHECKING:
    from fedseg.federation.transport import Transport

# A participant whose weight is below this fraction of the largest does not hide the others.
_MIN_RELATIVE_WEIGHT = 1e-3
# Each vector ends in this many zeros. They are zero in the sum only if every mask has canceled.
_CHECK_LENGTH = 4
# A block of this many values stays in the CPU cache while all masks are added to it.
_BLOCK_LENGTH = 1 << 16
_SECRETS_GROUP = f"{DELTA}/secrets"  # no algorithm's group can have this name
_CPU = torch.device("cpu")
_ROUND_SKIPPED = (
    "Round %d aggregates no update: %d client(s) have privacy budget left to train, and privacy.least_group is %d."
)


@dataclass(frozen=True)
class TensorGroup:
    """One of a round's weighted sums, such as that of the parameters, encoded as a vector of integers.

    The integers wrap around, so masks cancel exactly and in any order. Tensors are concatenated in order of name.
    """

    name: str
    index: int
    """The group's index in `Participant.weights` and `KeyAdvertisement.exponents`."""
    template: Tensors

    @property
    def dtype(self) -> torch.dtype:
        """The integer type. Buffers get 64 bits, so that a tiny variance keeps its precision beside a huge one."""
        return torch.int64 if self.name == BUFFERS else torch.int32

    @property
    def length(self) -> int:
        return sum(tensor.numel() for tensor in self.template.values()) + _CHECK_LENGTH

    def allocate_vector(self) -> torch.Tensor:
        """Return a vector of zeros with the group's length and integer type."""
        return torch.zeros(self.length, dtype=self.dtype)

    def compute_scale(self, participants: Sequence[Participant]) -> float:
        """Return the quantization scale at which the largest possible sum fills half of the integer range.

        The other half absorbs rounding, so no value is clipped.
        """
        max_sum = sum(
            participant.weights[self.index] * 2.0 ** participant.advertisement.exponents[self.index]
            for participant in participants
        )
        return 2.0 ** (torch.iinfo(self.dtype).bits - 2) / max_sum

    def encode(self, tensors: Tensors, factor: float, out: torch.Tensor) -> None:
        """Write `tensors`, multiplied by `factor` and rounded, into the integer vector `out`."""
        out[-_CHECK_LENGTH:] = 0
        for quantized, values in self._iter_blocks(out, tensors):
            quantized.copy_(torch.mul(values.to(self._float_dtype), factor).round_())

    def decode(self, vector: torch.Tensor, scale: float, out: Tensors) -> None:
        """Write the integers of `vector`, divided by `scale`, into the tensors `out`."""
        for quantized, values in self._iter_blocks(vector, out):
            values.copy_(quantized.to(self._float_dtype).div_(scale))

    def is_unmasked(self, vector: torch.Tensor) -> bool:
        """Return whether all masks in `vector` have canceled."""
        return not vector[-_CHECK_LENGTH:].any()

    def apply_masks(self, vector: torch.Tensor, added: Sequence[bytes], subtracted: Sequence[bytes]) -> None:
        """Add to `vector`, in place, the AES key stream of each key in `added`, and subtract those of `subtracted`."""
        values = vector.numpy()
        operations: list[np.ufunc] = [np.add] * len(added)
        operations += [np.subtract] * len(subtracted)
        # GCM encrypts in counter mode, twice as fast in OpenSSL as CTR. The nonce is fixed: each key makes one stream.
        streams = [
            Cipher(algorithms.AES(keys.derive_key(key, self.name)), modes.GCM(bytes(12))).encryptor()
            for key in (*added, *subtracted)
        ]
        zeros = memoryview(bytes(_BLOCK_LENGTH * values.itemsize))
        buffer = bytearray(len(zeros) + algorithms.AES.block_size // 8)
        for start in range(0, len(values), _BLOCK_LENGTH):
            block = values[start : start + _BLOCK_LENGTH]
            mask = np.frombuffer(buffer, values.dtype.newbyteorder("<"), len(block))
            for operation, stream in zip(operations, streams, strict=True):
                stream.update_into(zeros[: block.nbytes], buffer)
                operation(block, mask, out=block)

    @property
    def _float_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.int64 else torch.float32

    def _iter_blocks(self, vector: torch.Tensor, tensors: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield corresponding views of `vector` and `tensors`. Full-size temporaries would cost more than the math."""
        names = sorted(self.template)
        segments = vector[:-_CHECK_LENGTH].split([self.template[name].numel() for name in names])
        for name, segment in zip(names, segments, strict=True):
            yield from zip(segment.split(_BLOCK_LENGTH), tensors[name].view(-1).split(_BLOCK_LENGTH), strict=True)


def build_tensor_groups(algorithm: Algorithm, schema: ModelSchema) -> list[TensorGroup]:
    """Return one TensorGroup for each weighted sum that `algorithm` needs."""
    return [
        TensorGroup(name, index, schema.buffers if name == BUFFERS else schema.parameters)
        for index, name in enumerate(list_summed_groups(algorithm))
    ]


def compute_exponent_bound(tensors: Tensors) -> int:
    """Return the smallest e >= MIN_EXPONENT such that every value in `tensors` is below 2**e in magnitude."""
    extremes = [abs(value.item()) for tensor in tensors.values() if tensor.numel() for value in torch.aminmax(tensor)]
    return math.frexp(max([2.0 ** (MIN_EXPONENT - 1), *extremes]))[1]


def count_effective_participants(participants: Sequence[Participant]) -> int:
    """Return the number of `participants` that trained and have a non-negligible weight in every tensor group."""
    by_client = [participant.weights for participant in participants if participant.advertisement.has_trained]
    by_group = zip(*by_client, strict=True)
    counts = [sum(weight > _MIN_RELATIVE_WEIGHT * max(weights) for weight in weights) for weights in by_group]
    return min(counts, default=0)


def validate_group_size(size: int, min_size: int, description: str) -> None:
    """Raise FedsegError if `size` is below `min_size`. `description`, such as "round 3", names the group."""
    if size < min_size:
        raise FedsegError(
            f"Secure aggregation requires at least {min_size} clients, and {description} has {size}. "
            "Select more clients, or lower privacy.least_group."
        )


class SecureAggregationClient:
    """The client side of the protocol. Its guarantees hold for any sequence of requests.

    An update and its secrets are one store entry, and masks are derived from the secrets and the group digest. So no
    mask covers two different vectors: the same request gets the same reply, and any other request gets other masks.
    """

    def __init__(self, context: RunContext, store: ClientTensorStore) -> None:
        self._context = context
        self._store = store
        self._schema = ModelSchema(context)
        self._groups = build_tensor_groups(context.experiment.algorithm, self._schema)
        self._vectors = {group.name: group.allocate_vector() for group in self._groups}
        """Reused for every masked update, since allocating them takes as long as masking."""

    def store_update(self, request: TrainRequest, update: Groups, has_trained: bool = True) -> KeyAdvertisement:
        """Store `update` with fresh secrets, replacing any earlier update, and return its signed advertisement."""
        self._schema.validate_update(update)
        update = update | {BUFFERS: update[DELTA]}
        pending = {group.name: {name: update[group.name][name] for name in group.template} for group in self._groups}
        exponents = tuple(compute_exponent_bound(tensors) for tensors in pending.values())
        secret_keys = {name: secrets.token_bytes(keys.KEY_BYTES) for name in ("exchange", "own")}
        self._write_pending(request, pending, secret_keys)
        exchange_key = keys.derive_exchange_key(secret_keys["exchange"])
        signer = self._get_signer(request)
        return signer.sign_advertisement(request.client, request.round, exchange_key, exponents, has_trained)

    def mask_update(self, request: MaskRequest) -> MaskReply:
        """Weight, quantize and mask the stored update, and put the result in `request.update_entry`."""
        pending, secret_keys = self._read_pending(request)
        if "exchange" not in secret_keys:
            raise FedsegError("the client's update has already been aggregated, and cannot be masked again.")
        participant = self._validate_participants(request, keys.derive_exchange_key(secret_keys["exchange"]))
        digest = request.group_digest
        added = [_derive_self_mask_key(secret_keys, digest)]
        subtracted: list[bytes] = []
        for peer in request.participants:
            if peer is not participant:
                key = keys.derive_pairwise_key(secret_keys["exchange"], peer.advertisement.exchange_key, digest)
                (added if participant.client < peer.client else subtracted).append(key)
        for group in self._groups:
            vector = self._vectors[group.name]
            factor = participant.weights[group.index] * group.compute_scale(request.participants)
            group.encode(pending.get(group.name, {}), factor, out=vector)
            group.apply_masks(vector, added, subtracted)
        self._store.put(request.update_entry, self._vectors)
        return MaskReply()

    def reveal_self_mask_key(self, request: UnmaskRequest) -> UnmaskReply:
        """Return the self mask's key. The update and its secrets are erased first, so it can be in one sum only."""
        digest = request.group_digest
        _, secret_keys = self._read_pending(request)
        if "own" in secret_keys:
            secret_keys = {digest: _derive_self_mask_key(secret_keys, digest)}
            self._write_pending(request, {}, secret_keys)
        if digest not in secret_keys:
            raise FedsegError("the client's update has already been aggregated with other participants or weights.")
        return UnmaskReply(key=secret_keys[digest].hex())

    def _validate_participants(self, request: MaskRequest, exchange_key: str) -> Participant:
        """Return this client's entry in `request.participants`, or raise if the group would not hide its update."""
        participants = request.participants
        run_id = self._get_signer(request).run_id
        for peer in participants:
            if not keys.verify_advertisement(peer.advertisement, run_id, peer.client, request.round):
                raise FedsegError(f"the exchange key of {peer.client!r} is not signed for round {request.round}.")
            if not len(peer.weights) == len(peer.advertisement.exponents) == len(self._groups):
                raise FedsegError(f"participant {peer.client!r} must have {len(self._groups)} weights and exponents.")
        by_name = {peer.client: peer for peer in participants}
        if not len(by_name) == len({peer.advertisement.site_key for peer in participants}) == len(participants):
            raise FedsegError("the secure aggregation's participants contain a duplicate client name or site key.")
        min_size = self._context.experiment.privacy.least_group
        validate_group_size(count_effective_participants(participants), min_size, f"round {request.round}")
        participant = by_name.get(request.client)
        if participant is None or participant.advertisement.exchange_key != exchange_key:
            raise FedsegError("the secure aggregation's participants do not include this client's latest exchange key.")
        return participant

    def _write_pending(
        self, request: TrainRequest | UnmaskRequest, update: Groups, secret_keys: dict[str, bytes]
    ) -> None:
        tensors = {name: torch.tensor(list(key), dtype=torch.uint8) for name, key in secret_keys.items()}
        self._store.put(request.pending_update_entry, join_groups(update | {_SECRETS_GROUP: tensors}))

    def _read_pending(self, request: MaskRequest | UnmaskRequest) -> tuple[Groups, dict[str, bytes]]:
        """Return the client's stored update and its secret keys by name."""
        if request.pending_update_entry not in self._store.list_entries():
            raise FedsegError(f"the client has no stored update for the secure aggregation of round {request.round}.")
        update = split_groups(self._store.get(request.pending_update_entry, _CPU))
        return update, {name: tensor.numpy().tobytes() for name, tensor in update.pop(_SECRETS_GROUP).items()}

    def _get_signer(self, request: TrainRequest | MaskRequest) -> keys.Signer:
        return self._context.signer or keys.Signer.create_simulated(request.client)


def _derive_self_mask_key(secret_keys: dict[str, bytes], group_digest: str) -> bytes:
    return keys.derive_key(secret_keys["own"], f"own {group_digest}")


class SecureAggregationServer:
    """The server side of one attempt at a round's sums. Its memory use is independent of the number of clients."""

    def __init__(self, context: RunContext, schema: ModelSchema, store: TensorStore, transport: Transport) -> None:
        self._context = context
        self._store = store
        self._transport = transport
        self._groups = build_tensor_groups(context.experiment.algorithm, schema)
        self._sums = {group.name: group.allocate_vector() for group in self._groups}
        self._advertisements: dict[TrainRequest, KeyAdvertisement] = {}
        self.bytes_up = 0
        self.dropouts: dict[str, str] = {}
        """The failure reason of each client that dropped out after advertising its key."""

    def register_advertisement(self, request: TrainRequest, reply: TrainReply) -> int:
        """Verify and record the advertisement in `reply`, and return 0, the number of tensor bytes received.

        An invalid one is rejected here, since otherwise all other clients would fail instead of its sender.
        """
        advertisement = reply.advertisement
        if advertisement is None or len(advertisement.exponents) != len(self._groups):
            raise InvalidUpdateError(INVALID_REPLY)
        run_id = self._context.manifest.deployment or ""
        if not keys.verify_advertisement(advertisement, run_id, request.client, request.round):
            raise InvalidUpdateError("the client's exchange key for secure aggregation has an invalid signature.")
        self._advertisements[request] = advertisement
        return 0

    def compute_sums(self, aggregator: Aggregator, requests: Sequence[TrainRequest]) -> bool:
        """Fill `aggregator.sums` with the weighted updates of the clients in `requests`. Return False on a dropout.

        The sums stay zero if too few clients have privacy budget left to train.
        """
        participants = tuple(
            Participant(
                client=request.client,
                advertisement=self._advertisements[request],
                weights=tuple(aggregator.sums[group.name].weights[index] for group in self._groups),
            )
            for index, request in enumerate(requests)
        )
        round_number = requests[0].round
        min_size = self._context.experiment.privacy.least_group
        trained_count = sum(participant.advertisement.has_trained for participant in participants)
        if trained_count < min_size <= len(participants):
            # A spent budget never recovers, so an error would leave the run unable to finish.
            log.warning(_ROUND_SKIPPED, round_number, trained_count, min_size)
            return True
        validate_group_size(count_effective_participants(participants), min_size, f"round {round_number}")

        mask_requests = [MaskRequest(**request.header, participants=participants) for request in requests]
        for request, _ in self._send_requests(mask_requests, MaskReply):
            self._add_masked_update(request)
        if self.dropouts:
            return False  # no self mask is requested, so a late update reveals nothing

        digest = mask_requests[0].group_digest
        unmask_requests = [UnmaskRequest(**request.header, group_digest=digest) for request in requests]
        self_mask_keys = [bytes.fromhex(reply.key) for _, reply in self._send_requests(unmask_requests, UnmaskReply)]
        if self.dropouts:
            return False

        for group in self._groups:
            vector = self._sums[group.name]
            group.apply_masks(vector, added=[], subtracted=self_mask_keys)
            if not group.is_unmasked(vector):
                raise FedsegError(
                    f"The secure aggregation masks of round {round_number} do not cancel: a client sent an invalid "
                    "masked update or key."
                )
            group.decode(vector, group.compute_scale(participants), out=aggregator.sums[group.name].tensors)
        return True

    def _send_requests[RequestT: (MaskRequest, UnmaskRequest), ReplyT: (MaskReply, UnmaskReply)](
        self, requests: list[RequestT], reply_class: type[ReplyT]
    ) -> Iterator[tuple[RequestT, ReplyT]]:
        """Yield each request with its reply of `reply_class`. Clients that reply otherwise are added to `dropouts`."""
        for request, reply in zip(requests, self._transport.exchange(requests), strict=True):
            if isinstance(reply, reply_class):
                yield request, reply
            elif isinstance(reply, ErrorReply) and reply.is_fatal:
                raise FedsegError(format_client_failure(request, reply.reason))
            else:
                self.dropouts[request.client] = reply.reason if isinstance(reply, ErrorReply) else INVALID_REPLY

    def _add_masked_update(self, request: MaskRequest) -> None:
        """Add the masked update for `request` to the sums and delete it, or record its client as a dropout."""
        vectors: Mapping[str, torch.Tensor] = {}
        with suppress(OSError, KeyError, SafetensorError):
            vectors = self._store.get_view(request.update_entry, _CPU)
        if get_tensor_specs(vectors) != get_tensor_specs(self._sums):
            self.dropouts[request.client] = "the masked update is unreadable or does not match the global model."
            return
        for name, vector in self._sums.items():
            vector += vectors[name]
        self.bytes_up += count_bytes(vectors)
        self._store.delete_entry(request.update_entry)  # last, since another worker may at once reuse its file
