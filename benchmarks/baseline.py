"""The baseline: OpenCV's YuNet and SFace in process, on the same weights."""

import tempfile

import cv2
import numpy as np
import onnx

from benchmarks.common import MODELS_DIRECTORY
from standoff_models.arrays import l2_normalize
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime import graphs


class OpenCvPipeline:
    def __init__(self, threshold=0.6):
        registry = ModelRegistry((), MODELS_DIRECTORY)
        detector, encoder = (
            registry.resolve_weights(registry.entries[role])
            for role in (Role.FACE_DETECTOR, Role.FACE_ENCODER)
        )
        self.detector = cv2.FaceDetectorYN.create(str(detector), "", (320, 320), threshold)
        # OpenCV 5 cannot load the block-quantized file, so it gets the same weights as floats.
        model = onnx.load(encoder)
        graphs.dequantize_weights(model)
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(model, file.name)
            self.encoder = cv2.FaceRecognizerSF.create(file.name, "")

    def encode_file(self, data, all_faces=False):
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        return self.encode_image(image, all_faces)

    def encode_image(self, image, all_faces=False):
        """Return the template of the largest face in `image`, or with `all_faces` of each face."""
        self.detector.setInputSize(image.shape[1::-1])
        faces = self.detector.detect(image)[1]
        faces = [] if faces is None else sorted(faces, key=lambda face: -face[2] * face[3])
        chips = (
            self.encoder.alignCrop(image, face) for face in (faces if all_faces else faces[:1])
        )
        return [l2_normalize(self.encoder.feature(chip)[0]) for chip in chips]

    def encode_track(self, frames):
        """Return the mean template of `frames`, or zeros if none has a face."""
        templates = [vector for frame in frames for vector in self.encode_file(frame)]
        return l2_normalize(np.sum(templates, axis=0)) if templates else np.zeros(128, np.float32)
