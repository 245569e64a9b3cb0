"""Cryptographically secure random numbers on the host, reproducible from a secret key."""

import hashlib
import random
import secrets
from itertools import count

KEY_BYTES = 32


def create_secret_key() -> str:
    return secrets.token_hex(KEY_BYTES)


def derive_bytes(key: str, purpose: str, byte_count: int) -> bytes:
    """Returns `byte_count` bytes of SHAKE-256, as a pseudorandom function of `purpose`."""
    return hashlib.shake_256(f"{key}/{purpose}".encode()).digest(byte_count)


class SecureRandom(random.Random):
    """The standard library's distributions, on bits from `derive_bytes`."""

    def __init__(self, key: str, purpose: str) -> None:
        super().__init__()
        self._words = (
            word
            for block in count()
            for word in memoryview(derive_bytes(key, f"{purpose}/{block}", 4096)).cast("Q")
        )

    def getrandbits(self, bit_count: int, /) -> int:
        return next(self._words) >> (64 - bit_count)

    def random(self) -> float:
        return self.getrandbits(53) / 2**53
