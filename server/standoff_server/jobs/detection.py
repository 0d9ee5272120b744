"""The job of Detect."""

from standoff import arrays
from standoff.v1 import standoff_pb2 as pb
from standoff_models.detection.people import LocatedFace
from standoff_models.modalities import Modality
from standoff_server.converters import requests, responses
from standoff_server.workers.context import WorkerContext


def detect_people(
    worker: WorkerContext, image: pb.Image, modality: Modality, include_templates: bool
) -> pb.DetectResponse:
    """Locate and assess every person in `image`, or only the one at its hint."""
    models, input_image = worker.pipeline.modalities[modality], requests.parse_image(image)
    response = pb.DetectResponse()
    with worker.time_stage("encode"):
        if input_image.has_hint:
            people = [models.locate_primary(input_image)]
        else:
            people = list(models.locate_all(input_image))
        for person in worker.iterate_until_cancelled(people):
            ((scores, _),) = models.assess_quality([models.align_chip(person)])
            detection = response.detections.add(
                box=responses.build_box(person.box), quality=responses.build_quality(scores)
            )
            if isinstance(person, LocatedFace):
                detection.landmarks[:] = person.landmarks.ravel().tolist()
                detection.confidence = person.confidence
            if include_templates:
                template = models.encode_gallery_template(person)
                detection.template.CopyFrom(arrays.encode_array(template))
    if include_templates:
        response.space = next(iter(worker.pipeline.registry.get_gallery_spaces(modality)))
    return response
