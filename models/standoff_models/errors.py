"""Exceptions raised by the pipeline. Each has a stable reason code."""


class ModelError(Exception):
    """A pack, a weights file or a device cannot be used."""

    reason = "MODEL_UNAVAILABLE"


class ModelNotDownloadedError(ModelError):
    """A model's file is not on this machine, and this process may not download it."""

    def __init__(self, role_name: str) -> None:
        super().__init__(role_name)
        self.role_name = role_name

    def __str__(self) -> str:
        return f"the {self.role_name} has not been downloaded"


class InputError(Exception):
    """An input is malformed or exceeds a limit."""

    reason = "INVALID_ARGUMENT"

    def strip_traceback(self) -> InputError:
        """Remove the traceback and chained exceptions, and return this error.

        Call it before storing the error: stack frames would keep the decoded image in memory.
        """
        self.__context__ = self.__cause__ = None
        return self.with_traceback(None)


class ImageError(InputError):
    """An image cannot be decoded, or exceeds a limit."""

    reason = "BAD_IMAGE"


class FaceNotFoundError(InputError):
    """An image contains no detectable face."""

    reason = "NO_FACE"


class BodyNotFoundError(FaceNotFoundError):
    """An image is not one person's crop, and contains no detectable person."""

    reason = "NOT_A_BODY"

    def __init__(self, message: str = "no person was found in the image") -> None:
        super().__init__(message)


class UnusableImageError(InputError):
    """An image would produce a low-quality or ambiguous template."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (str(self), self.reason)


def build_spectrum_error(modality: str) -> UnusableImageError:
    """Return the error for a face of the other spectrum than `modality`."""
    if modality == "face":
        message = (
            "the face is a thermal image, not a visible-light photo; use modality 'thermal', "
            "or 'thermal_to_thermal' to verify against it"
        )
    else:
        message = f"the face is a visible-light photo; use modality 'face', not '{modality}'"
    return UnusableImageError(message, "WRONG_MODALITY")


# The console's text for each quality flag of a stored photo, by reason code.
QUALITY_FLAG_MESSAGES = {
    "DARK": "it was enrolled too dark to be recognised; enrol it again",
    "NOT_UPRIGHT": "it was enrolled on its side or upside down; enrol it again",
    "NOT_A_FACE": "it shows no real face",
    "NOT_A_BODY": "it is not one person's crop",
    "POOR_QUALITY": "it is too blurred, noisy or turned to be recognised well",
    "WRONG_MODALITY": "it is a thermal image enrolled as a face, or the reverse; enrol it again",
    "DISTORTED": "a lens or a wrong aspect ratio distorts it, so strangers may match it",
    "MISFILED": "it matches another subject, and none of this one's other photos supports it",
}
