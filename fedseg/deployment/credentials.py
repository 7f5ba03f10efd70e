"""The federation's certificate authority (CA), the coordinator's TLS certificate, and the sites' ECDSA keys."""

import ipaddress
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedseg.errors import FedsegError
from fedseg.federation.keys import encode_public_key
from fedseg.support.files import write_secret, write_text

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

_CURVE = ec.SECP384R1()
_VALIDITY = timedelta(days=3650)
_CA_NAME = x509.Name.from_rfc4514_string("CN=fedseg federation")
_SERVER_NAME = x509.Name.from_rfc4514_string("CN=fedseg coordinator")
_CA_KEY_USAGE = x509.KeyUsage(
    key_cert_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)
_KEYGEN_HINT = "Generate a key pair with: ssh-keygen -t ecdsa -b 384 -N '' -f site.key"


def create_ca(certificate_path: Path, key_path: Path) -> None:
    """Write a new self-signed CA certificate and its private key."""
    key = ec.generate_private_key(_CURVE)
    builder = _build_certificate(_CA_NAME, key, key).add_extension(x509.BasicConstraints(True, 0), critical=True)
    _write_certificate(builder.add_extension(_CA_KEY_USAGE, critical=True), key, key, certificate_path, key_path)


def create_server_certificate(ca_key: PrivateKey, hosts: list[str], certificate_path: Path, key_path: Path) -> None:
    """Write a new TLS certificate for `hosts` (DNS names or IP addresses) and its private key."""
    key = ec.generate_private_key(_CURVE)
    names = x509.SubjectAlternativeName(map(_to_general_name, dict.fromkeys(hosts)))
    builder = _build_certificate(_SERVER_NAME, key, ca_key).add_extension(names, critical=False)
    _write_certificate(builder, key, ca_key, certificate_path, key_path)


def create_site_key(path: Path) -> str:
    """Write a new private key in OpenSSH format to `path`, and return the encoded public key."""
    key = ec.generate_private_key(_CURVE)
    write_secret(path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    return encode_public_key(key.public_key())


def read_ca_key(path: Path) -> PrivateKey:
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    assert isinstance(key, PrivateKey)
    return key


def read_ca_public_key(certificate_path: Path) -> PublicKey:
    try:
        key = x509.load_pem_x509_certificate(certificate_path.read_bytes()).public_key()
    except ValueError:
        key = None
    if not isinstance(key, PublicKey):
        raise FedsegError(f"{certificate_path} is not a valid CA certificate. Ask the coordinator for a current kit.")
    return key


def read_public_key(path: Path) -> str:
    """Return the encoded key of the OpenSSH public key file at `path`."""
    try:
        return encode_public_key(serialization.load_ssh_public_key(path.read_text("utf-8-sig").strip().encode()))
    except (ValueError, UnsupportedAlgorithm) as error:
        raise FedsegError(f"{path} is not a public ECDSA key (a .pub file). {_KEYGEN_HINT}") from error


def derive_public_key(key_path: Path) -> str:
    """Restrict the private key file at `key_path` to its owner, validate it, and return the encoded public key."""
    # A kit that was sent by email or on a USB drive has lost its permissions.
    if key_path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        key_path.chmod(0o600)
    try:
        return encode_public_key(serialization.load_ssh_private_key(key_path.read_bytes(), None).public_key())
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise FedsegError(f"{key_path} is not a private ECDSA key without a passphrase. {_KEYGEN_HINT}") from error


def parse_public_key(encoded_key: str) -> PublicKey:
    """Parse a result of `read_public_key` or `create_site_key`."""
    key = serialization.load_ssh_public_key(encoded_key.encode())
    assert isinstance(key, PublicKey)
    return key


def parse_private_key(content: bytes) -> PrivateKey:
    """Parse the content of a key file that `derive_public_key` has validated."""
    key = serialization.load_ssh_private_key(content, None)
    assert isinstance(key, PrivateKey)
    return key


def _build_certificate(subject: x509.Name, key: PrivateKey, ca_key: PrivateKey) -> x509.CertificateBuilder:
    start_time = datetime.now(UTC) - timedelta(days=1)  # a site's clock may be behind
    return (
        x509.CertificateBuilder(_CA_NAME, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start_time)
        .not_valid_after(start_time + _VALIDITY)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
    )


def _write_certificate(
    builder: x509.CertificateBuilder, key: PrivateKey, ca_key: PrivateKey, certificate_path: Path, key_path: Path
) -> None:
    write_secret(key_path, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    write_text(certificate_path, builder.sign(ca_key, hashes.SHA384()).public_bytes(Encoding.PEM).decode())


def _to_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
