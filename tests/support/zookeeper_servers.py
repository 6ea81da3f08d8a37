"""ZooKeeper, set up in other ways."""

import trustme
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from .servers import HOST, ZooKeeper, free_port


class SmallZooKeeper(ZooKeeper):
    """Takes two connections from a host."""

    def config(self):
        return super().config() | {"maxClientCnxns": 2}


class TlsZooKeeper(ZooKeeper):
    """Speaks TLS on `tls_port`, to clients that have a certificate."""

    def prepare(self):
        self.tls_port = free_port()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        for name, subject in (("server", HOST), ("client", "client.test")):
            pem = authority.issue_cert(subject).private_key_and_cert_chain_pem
            # Java reads only PKCS #8 keys.
            key = load_pem_private_key(pem.bytes(), None)
            chain = pem.bytes()[pem.bytes().index(b"-----BEGIN CERTIFICATE") :]
            pkcs8 = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
            (self.folder / f"{name}.pem").write_bytes(pkcs8 + chain)

    def config(self):
        return super().config() | {
            "secureClientPort": self.tls_port,
            "secureClientPortAddress": HOST,
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": self.folder / "server.pem",
            "ssl.trustStore.location": self.folder / "ca.pem",
            "ssl.hostnameVerification": "false",
        }

    def command(self):
        # TLS needs a part of Netty that the manifest of Debian's jar leaves out.
        jars = f"{self.jar}:{self.jar.with_name('netty-codec.jar')}"
        return [jars if part == self.jar else part for part in super().command()]
