"""Certificates, listeners and users for the tests' broker. Its plaintext listener stays open to all."""

import trustme
from cryptography.hazmat.primitives import serialization

from foldstream_stream.broker import HOST, free_port

PASSWORD = "s3cret-pw"


class Secured:
    def __init__(self, folder):
        authority, stranger = trustme.CA(), trustme.CA()
        self.ca, self.other_ca = folder / "ca.pem", folder / "other-ca.pem"
        self.server, self.client, self.other_client = (
            folder / f"{n}.pem" for n in ("server", "client", "other")
        )
        authority.cert_pem.write_to_path(self.ca)
        stranger.cert_pem.write_to_path(self.other_ca)
        for path, issuer, name in [
            (self.server, authority, HOST),
            (self.client, authority, "client"),
            (self.other_client, stranger, "client"),
        ]:
            issued = issuer.issue_cert(name)
            key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
            pkcs8 = (
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
            path.write_bytes(key.private_bytes(*pkcs8) + issued.cert_chain_pems[0].bytes())
        self.sasl, self.mutual = f"{HOST}:{free_port()}", f"{HOST}:{free_port()}"

    def broker_settings(self, port):
        controller = f"{HOST}:{free_port()}"
        plain = f'plain.PlainLoginModule required user_admin="{PASSWORD}" user_worker="{PASSWORD}";'
        return {
            "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{controller},"
            f"SASL_SSL://{self.sasl},SSL://{self.mutual}",
            "controller.quorum.voters": f"1@{controller}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"
            "SSL:SSL,SASL_SSL:SASL_SSL",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.server,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca,
            "listener.name.ssl.ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^.+$/admin/",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f"org.apache.kafka.common.security.{plain}",
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin",
        }

    def options(self, **changes):
        """For SASL PLAIN over TLS, as a user who may do anything."""
        options = {"brokers": self.sasl, "security_protocol": "SASL_SSL", "ssl_ca": self.ca}
        options |= {"sasl_username": "admin", "sasl_password": PASSWORD} | changes
        return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]

    def mutual_options(self, **changes):
        mutual = {"brokers": self.mutual, "security_protocol": "SSL", "ssl_cert": self.client}
        return self.options(**mutual | {"sasl_username": None, "sasl_password": None} | changes)
