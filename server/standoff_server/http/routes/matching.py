"""Routes for identification and verification."""

from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from standoff.calls import matching
from standoff.calls.base import UnaryCall
from standoff.errors import InvalidArgumentError
from standoff.inputs import Clip, Frame, Stokes
from standoff.results import Detection, Identification, Verification
from standoff.v1 import standoff_pb2 as pb
from standoff_server.http.clips import ResolvedFile, decode_clips
from standoff_server.http.dispatch import create_router, describe_route, serve_call
from standoff_server.http.parameters import (
    ModalityName,
    PathName,
    StrictRequestModel,
)
from standoff_server.http.uploads import JsonNumbers, parse_form

router = create_router("Matching")
# By plane count: a raw mosaic; S0, S1 and S2; or four polarizer angles.
_STOKES_CONSTRUCTORS: dict[int, Any] = {1: Stokes.from_mosaic, 3: Stokes, 4: Stokes.from_angles}


class _ProbeForm(StrictRequestModel):
    image: list[bytes] = Field([], description="An image or a clip; repeated, one track's frames.")
    plane: list[bytes] = Field(
        [],
        description="Instead of `image`, one polarimetric image: S0, S1 and S2; or the images at "
        "0, 45, 90 and 135 degrees; or one raw mosaic.",
    )
    modality: ModalityName = "face"
    rerank: bool = True
    camera: str = Field("", description="The camera name for the audit log and for reviews.")

    async def decode_frames(self, request: Request) -> list[ResolvedFile]:
        """Return the probe's frames from the `image` or the `plane` uploads."""
        if bool(self.image) == bool(self.plane):
            raise InvalidArgumentError(
                "exactly one of the file fields `image` and `plane` is required, "
                f"got {'both' if self.image else 'neither'}"
            )
        if self.image:
            return await decode_clips(request, self.image)
        if len(self.plane) not in _STOKES_CONSTRUCTORS:
            raise InvalidArgumentError(f"`plane` must have 1, 3 or 4 files, got {len(self.plane)}")
        return [_STOKES_CONSTRUCTORS[len(self.plane)](*self.plane)]


class _HintedProbeForm(_ProbeForm):
    box: JsonNumbers = Field("", description="The face or body in the probe: `x,y,width,height`.")
    landmarks: JsonNumbers = Field("", description="`x,y` of the eyes, nose tip and mouth corners.")
    aligned: bool = Field(False, description="The image is already a five-point chip.")


class IdentifyAllForm(_ProbeForm):
    top_k: int = Field(5, ge=1, le=100)
    fpir: float | None = Field(None, description="The target false positive identification rate.")
    include_crops: bool = Field(False, description="Add each candidate's crop. Requires export.")

    def build_search_options(self, *, include_tilt: bool = False) -> pb.SearchOptions:
        """Convert the form's search fields to a `SearchOptions` message."""
        return matching.build_search_options(
            top_k=self.top_k,
            fpir=self.fpir,
            rerank=self.rerank,
            include_crops=self.include_crops,
            include_tilt=include_tilt,
        )


class IdentifyForm(IdentifyAllForm, _HintedProbeForm):
    body: list[bytes] = Field([], description="The same person's body, to fuse with the face.")
    include_tilt: bool = False


class VerifyForm(_HintedProbeForm):
    reference: bytes = Field(b"", description="A visible photo to compare with.")
    gallery: str = Field("", description="With `subject_id`, instead of `reference`.")
    subject_id: str = ""
    fmr: float | None = Field(None, description="The target false match rate.")


class PreviewForm(StrictRequestModel):
    image: bytes = Field(description="An image file.")


class DetectForm(PreviewForm):
    modality: ModalityName = "face"
    box: JsonNumbers = Field("", description="Only the person at `x,y,width,height`.")
    include_templates: bool = Field(False, description="Add each template. Requires export.")


@dataclass(frozen=True)
class Preview:
    jpeg: bytes
    width: int  # of the upright original
    height: int


def _split_coordinates(text: str) -> list[str] | None:
    """Split a comma-separated form field. The request builder validates the numbers."""
    return text.strip("[]").split(",") if text else None


@router.post(
    "/galleries/{gallery}/identify",
    **describe_route("Identify", Identification, upload=IdentifyForm),
)
async def identify(request: Request, gallery: PathName) -> Response:
    """Search the gallery for one person. `unknown` is not an error. Requires the match role."""
    form = parse_form(request, IdentifyForm)
    call = matching.build_identify_call(
        gallery,
        await form.decode_frames(request),
        form.build_search_options(include_tilt=form.include_tilt),
        modality=form.modality,
        box=_split_coordinates(form.box),
        landmarks=_split_coordinates(form.landmarks),
        aligned=form.aligned,
        body=await decode_clips(request, form.body) or None,
        camera=form.camera,
    )
    return await serve_call(request, call)


@router.post(
    "/galleries/{gallery}/identify-all",
    **describe_route("Identify", list[Identification], upload=IdentifyAllForm),
)
async def identify_all(request: Request, gallery: PathName) -> Response:
    """Search for every face in one image, most prominent first. Requires the match role."""
    form = parse_form(request, IdentifyAllForm)
    frame, *other_frames = await form.decode_frames(request)
    if other_frames or isinstance(frame, Clip):
        raise InvalidArgumentError("identify-all takes one `image` file, which must not be a clip")
    call = matching.build_identify_all_call(
        gallery, frame, form.build_search_options(), modality=form.modality, camera=form.camera
    )
    return await serve_call(request, call)


@router.post("/verify", **describe_route("Verify", Verification, upload=VerifyForm))
async def verify(request: Request) -> Response:
    """Compare a probe with a reference image or an enrolled subject. Requires the match role."""
    form = parse_form(request, VerifyForm)
    call = matching.build_verify_call(
        await form.decode_frames(request),
        form.reference or None,
        gallery=form.gallery,
        subject_id=form.subject_id,
        modality=form.modality,
        fmr=form.fmr,
        rerank=form.rerank,
        box=_split_coordinates(form.box),
        landmarks=_split_coordinates(form.landmarks),
        aligned=form.aligned,
        camera=form.camera,
    )
    return await serve_call(request, call)


@router.post("/detect", **describe_route("Detect", list[Detection], upload=DetectForm))
async def detect(request: Request) -> Response:
    """Locate the people in an image, without searching a gallery. Requires the match role."""
    form = parse_form(request, DetectForm)
    call = matching.build_detect_call(
        Frame(form.image, _split_coordinates(form.box)),
        modality=form.modality,
        include_templates=form.include_templates,
    )
    return await serve_call(request, call)


@router.post("/preview", **describe_route("RenderPreview", Preview, upload=PreviewForm))
async def render_preview(request: Request) -> Response:
    """Convert an image to a JPEG that a browser can display. Requires the match or enroll role."""
    call = UnaryCall(
        pb.RenderPreviewRequest(encoded=parse_form(request, PreviewForm).image),
        lambda response: Preview(response.jpeg, response.width, response.height),
    )
    return await serve_call(request, call)
