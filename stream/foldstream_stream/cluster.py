"""How to reach Kafka, and how to be let in."""

import functools
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cyclopts import Parameter

from foldstream.errors import FoldstreamError


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Cluster:
    brokers: str
    """HOST:PORT, or several with commas between."""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    """As Kafka's clients name it. Certificates and host names are always verified."""
    ssl_ca: Path | None = None
    """A PEM file of authorities to trust. By default, the system's."""
    ssl_cert: Path | None = None
    """This client's PEM certificate, for mutual TLS."""
    ssl_key: Path | None = None
    """Its PEM key, without a passphrase, unless that is in the certificate's file."""
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    """For the SASL protocols."""
    sasl_username: str | None = None
    """For the SASL protocols."""
    sasl_password: str | None = field(default=None, repr=False)
    """Better given as FOLDSTREAM_SASL_PASSWORD, which other users of the machine cannot see."""

    def __post_init__(self) -> None:
        # Credentials that were silently ignored would send users' text in the clear.
        protocol = self.security_protocol
        if (self.ssl_ca or self.ssl_cert or self.ssl_key) and not protocol.endswith("SSL"):
            raise FoldstreamError(f"--ssl options need --security-protocol SSL or SASL_SSL, not {protocol}.")
        if not protocol.startswith("SASL") == bool(self.sasl_username) == bool(self.sasl_password):
            raise FoldstreamError(
                "--sasl-username, --sasl-password and a --security-protocol with SASL go together."
            )

    def client_options(self) -> dict[str, Any]:
        """For every Kafka client that foldstream opens."""
        secured = self.security_protocol.endswith("SSL")
        return {
            "bootstrap_servers": [address.strip() for address in self.brokers.split(",")],
            "security_protocol": self.security_protocol,
            "ssl_context": _tls(self.ssl_ca, self.ssl_cert, self.ssl_key) if secured else None,
            "sasl_mechanism": self.sasl_mechanism,
            "sasl_plain_username": self.sasl_username,
            "sasl_plain_password": self.sasl_password,
        }


@functools.cache
def _tls(authorities: Path | None, certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authorities)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = ", ".join(str(path) for path in (authorities, certificate, key) if path)
        raise FoldstreamError(f"Cannot load the TLS files ({files}): {error}") from None
    return context
