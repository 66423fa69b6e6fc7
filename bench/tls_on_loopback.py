"""Both ends of TLS connections on loopback, with key.pem and certificate.pem. Prints what was agreed and sent."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

SETTINGS = [
    (ssl.TLSVersion.TLSv1_3, "DEFAULT"),
    (ssl.TLSVersion.TLSv1_2, "ECDHE+AESGCM"),
    (ssl.TLSVersion.TLSv1_2, "ECDHE+CHACHA20"),
    (ssl.TLSVersion.TLSv1_2, "ECDHE+AES+SHA256"),
]


def answer(listener: socket.socket) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
        connection.sendall(connection.recv(4096).upper())


def ask(address: tuple[str, int], version: ssl.TLSVersion, ciphers: str) -> None:
    context = ssl.create_default_context(cafile="certificate.pem")
    context.maximum_version = version
    context.set_ciphers(ciphers)
    with context.wrap_socket(socket.create_connection(address), server_hostname="localhost") as connection:
        connection.sendall(b"hello " * 500)
        print(connection.cipher(), connection.recv(4096))


if __name__ == "__main__":
    socket.setdefaulttimeout(30)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        for setting in SETTINGS:
            server = thread.submit(answer, listener)
            ask(listener.getsockname(), *setting)
            server.result()
