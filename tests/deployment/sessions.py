"""The coordinator's and a site's signing sessions, with the keys of a federation directory."""

from fedseg.deployment.credentials import parse_private_key, parse_public_key, read_ca_key, read_ca_public_key
from fedseg.deployment.protocol import CoordinatorSession, SiteSession
from fedseg.deployment.registry import CA_CERTIFICATE_FILE, SITE_KEY_FILE, FederationDirectory
from tests.helpers import ROOT

# Written by `fedseg federate` before messages were signed. Its keys protect nothing.
STORED_FEDERATION = FederationDirectory(ROOT / "tests" / "stored" / "federation-format-2")


def create_coordinator_session(site, federation=STORED_FEDERATION):
    (public_key,) = (entry.public_key for entry in federation.read_registry().sites if entry.name == site)
    return CoordinatorSession(read_ca_key(federation.ca_key), parse_public_key(public_key))


def create_site_session(site, handler=lambda message: message, federation=STORED_FEDERATION):
    kit = federation.get_kit_directory(site)
    return SiteSession(
        parse_private_key((kit / SITE_KEY_FILE).read_bytes()),
        read_ca_public_key(kit / CA_CERTIFICATE_FILE),
        handler,
    )
