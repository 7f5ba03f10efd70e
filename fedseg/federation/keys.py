"""Keys for secure aggregation: sites' ECDSA signatures, X25519 key agreement, and the derivation of mask keys."""

import base64
import hashlib
import json
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key

from fedseg.federation.messages import KeyAdvertisement
from fedseg.support.seeding import derive_seed

KEY_BYTES = 32
_SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA384())


def encode_public_key(key: object) -> str:
    """Return the ECDSA public key `key` in OpenSSH format, as in a .pub file."""
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError(f"a site key must be an ECDSA public key, which Flower requires, got {type(key).__name__}")
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def compute_key_fingerprint(public_key: str) -> str:
    """Return the SHA-256 fingerprint of `public_key`, which is in OpenSSH format, as `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(base64.b64decode(public_key.split()[1])).digest()
    return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"


@dataclass(frozen=True)
class Signer:
    """Signs one site's key advertisements in one run."""

    run_id: str
    private_key: ec.EllipticCurvePrivateKey

    @classmethod
    def create_simulated(cls, client: str) -> Signer:
        """Derive a key from the name `client`. It is not secret, since a simulation has all data on one machine."""
        return cls(run_id="", private_key=ec.derive_private_key(1 + derive_seed("site key", client), ec.SECP384R1()))

    def sign_advertisement(
        self, client: str, round_number: int, exchange_key: str, exponents: tuple[int, ...], has_trained: bool = True
    ) -> KeyAdvertisement:
        """Return an advertisement of `exchange_key` that is valid only for this run, `client` and `round_number`."""
        site_key = encode_public_key(self.private_key.public_key())
        unsigned = KeyAdvertisement(
            site_key=site_key, exchange_key=exchange_key, exponents=exponents, has_trained=has_trained, signature=""
        )
        payload = _build_payload(unsigned, self.run_id, client, round_number)
        return unsigned.model_copy(update={"signature": self.private_key.sign(payload, _SIGNATURE_ALGORITHM).hex()})


def verify_advertisement(advertisement: KeyAdvertisement, run_id: str, client: str, round_number: int) -> bool:
    """Return whether `advertisement` was signed with its `site_key` for `run_id`, `client` and `round_number`."""
    payload = _build_payload(advertisement, run_id, client, round_number)
    try:
        key = load_ssh_public_key(advertisement.site_key.encode())
        # Only the canonical encoding is valid, so that one key cannot count as several sites.
        if not isinstance(key, ec.EllipticCurvePublicKey) or encode_public_key(key) != advertisement.site_key:
            return False
        key.verify(bytes.fromhex(advertisement.signature), payload, _SIGNATURE_ALGORITHM)
    except ValueError, InvalidSignature, UnsupportedAlgorithm:
        return False
    return True


def _build_payload(advertisement: KeyAdvertisement, run_id: str, client: str, round_number: int) -> bytes:
    """Return the bytes that an advertisement's signature covers."""
    signed_fields = [advertisement.exchange_key, advertisement.exponents, advertisement.has_trained]
    return json.dumps(["fedseg offer", run_id, client, round_number, *signed_fields]).encode()


def derive_exchange_key(secret: bytes) -> str:
    """Return the X25519 public key of the private key `secret`, in hexadecimal."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw().hex()


def derive_pairwise_key(secret: bytes, peer_exchange_key: str, group_digest: str) -> bytes:
    """Return the mask key that the owner of `secret` and its peer both derive. It is specific to `group_digest`."""
    peer_key = X25519PublicKey.from_public_bytes(bytes.fromhex(peer_exchange_key))
    return derive_key(X25519PrivateKey.from_private_bytes(secret).exchange(peer_key), f"pair {group_digest}")


def derive_key(secret: bytes, purpose: str) -> bytes:
    """Derive a key of KEY_BYTES bytes from `secret` with HKDF-SHA256. Each `purpose` gives an independent key."""
    return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=f"fedseg mask {purpose}".encode()).derive(secret)
