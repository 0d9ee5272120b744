"""State that passes between jobs through the API process, which never deserializes it."""

import pickle
from dataclasses import dataclass


@dataclass(frozen=True)
class SerializedPayload[T]:
    """A pickled value. Workers stay stateless: any can run the next job, even after a crash."""

    data: bytes

    @staticmethod
    def serialize(value: T) -> SerializedPayload[T]:
        return SerializedPayload(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def deserialize(self) -> T:
        value: T = pickle.loads(self.data)
        return value
