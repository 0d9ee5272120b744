"""Property-based tests: no request, however malformed, returns INTERNAL."""

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from standoff.arrays import encode_array
from standoff.v1 import standoff_pb2 as pb
from standoff.v1.standoff_pb2_grpc import StandoffServiceStub
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    MODELS_DIRECTORY,
    encode_image,
    load_photo,
    make_unit_vectors,
    run_server,
    write_pooling_pack,
)

FACE = load_photo(ENROLLED[0])
METHODS = pb.DESCRIPTOR.services_by_name["StandoffService"].methods_by_name
NUMBERS = st.floats(width=32) | st.floats(-50, 250, width=32)
SCALARS = {
    Field.TYPE_STRING: st.sampled_from(["", "g", "s", "{}", "match"]) | st.text(max_size=12),
    Field.TYPE_BYTES: st.binary(max_size=20),
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_FLOAT: NUMBERS,
    Field.TYPE_DOUBLE: st.floats(0, 1) | st.floats(),
    Field.TYPE_ENUM: st.integers(0, 5),
    Field.TYPE_UINT32: st.integers(0, 9) | st.integers(0, 2**32 - 1),
    Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.TYPE_INT32: st.integers(-(2**31), 2**31 - 1),
    Field.TYPE_INT64: st.integers(-(2**63), 2**63 - 1),
}
RASTERS = arrays.arrays(
    st.sampled_from([np.uint8, np.int16, np.uint32, np.float32, np.float64]),
    st.sampled_from([(9, 9), (24, 24), (8, 300), (40, 30, 3), (16, 16, 4), (1, 128), (0, 128)]),
).map(encode_array)


@st.composite
def corrupt_image_bytes(draw):
    data = bytearray(
        encode_image(FACE, draw(st.sampled_from([".jpg", ".png", ".tiff", ".bmp", ".webp"])))
    )
    for offset, value in draw(
        st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=3)
    ):
        data[offset] = value
    return bytes(data)


SINGLE_IMAGES = st.builds(pb.Image, encoded=corrupt_image_bytes()) | st.builds(
    pb.Image, array=RASTERS
)
SOURCES = st.builds(lambda: {"array": encode_array(FACE)}) | st.one_of(
    st.fixed_dictionaries({"encoded": corrupt_image_bytes()}),
    st.fixed_dictionaries({"array": RASTERS}),
    st.fixed_dictionaries(
        {"stokes": st.builds(pb.Stokes, planes=st.lists(SINGLE_IMAGES, max_size=5))}
    ),
    RASTERS.map(lambda plane: {"stokes": pb.Stokes(planes=[pb.Image(array=plane)] * 3)}),
)
HINTS = st.sampled_from([{}, {"aligned": True}]) | st.one_of(
    st.fixed_dictionaries(
        {"box": st.builds(pb.Box, x=NUMBERS, y=NUMBERS, width=NUMBERS, height=NUMBERS)}
    ),
    st.fixed_dictionaries({"landmarks": st.lists(NUMBERS, min_size=10, max_size=10)}),
)
IMAGES = st.builds(lambda source, hint: pb.Image(**source, **hint), SOURCES, HINTS)


def build_message_strategy(descriptor):
    if descriptor.name == "Image":
        return IMAGES
    fields = {}
    for field in descriptor.fields:
        element = (
            build_message_strategy(field.message_type)
            if field.message_type
            else SCALARS[field.type]
        )
        fields[field.name] = (
            st.lists(element, min_size=1, max_size=2) if field.is_repeated else element
        )
    # Always set these fields, so that most requests pass the initial validation.
    required = {name: fields.pop(name) for name in ("frames", "photos", "frame") if name in fields}
    required |= {
        name: st.just(name[0]) | fields.pop(name)
        for name in ("gallery", "subject_id")
        if name in fields
    }
    strategy = st.fixed_dictionaries(required, optional=fields).map(
        lambda values: descriptor._concrete_class(**values)
    )
    return strategy | RASTERS if descriptor.name == "Array" else strategy


@pytest.fixture(scope="module")
def call_rpc(pipeline, tmp_path_factory):
    directory = tmp_path_factory.mktemp("any")
    custom_pipeline = Pipeline(
        ModelRegistry(
            [write_pooling_pack(directory / "pack", "body_encoder", 128, 64)], MODELS_DIRECTORY
        ),
        pipeline.runtime,
    )
    custom_pipeline.networks.loaded |= {
        role: network for role, network in pipeline.networks.loaded.items() if "body" not in role
    }
    with (
        run_server(custom_pipeline, directory / "data") as server,
        grpc.insecure_channel(server.address) as channel,
    ):

        def get_status_code(method_name, request):
            if "g" not in [gallery.name for gallery in server.client.list_galleries()]:
                server.client.create_gallery("g")
            server.client.import_templates("g", ["s"], make_unit_vectors(1))
            method = getattr(StandoffServiceStub(channel), method_name)
            is_streaming = METHODS[method_name].client_streaming
            try:
                response = method(
                    iter([request]) if is_streaming else request,
                    metadata=[("authorization", f"Bearer {ADMIN_KEY}")],
                )
                if is_streaming:
                    list(response)
            except grpc.RpcError as error:
                return error.code().name
            return "OK"

        yield get_status_code


ALLOWED_STATUS_CODES = {
    "OK",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
}


@pytest.mark.parametrize("method_name", METHODS)
@settings(max_examples=30)
@given(data=st.data())
def test_arbitrary_message_never_returns_internal(call_rpc, method_name, data):
    assert (
        call_rpc(method_name, data.draw(build_message_strategy(METHODS[method_name].input_type)))
        in ALLOWED_STATUS_CODES
    )


@settings(max_examples=250)
@given(IMAGES, st.integers(1, 4))
def test_arbitrary_image_never_returns_internal(call_rpc, image, modality):
    request = pb.IdentifyRequest(gallery="g", frames=[image], modality=modality)
    no_templates = ["NOT_FOUND"] if modality == pb.MODALITY_BODY else []
    assert call_rpc("Identify", request) in ("OK", "INVALID_ARGUMENT", *no_templates)
    request = pb.EnrollRequest(gallery="g", subject_id="s", photos=[image], modality=modality)
    assert call_rpc("Enroll", request) in ("OK", "INVALID_ARGUMENT")
