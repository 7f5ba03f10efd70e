"""Write small DICOM series and segmentations. Arrays are (slices, rows, columns), and positions are in LPS mm."""

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

PATIENT_NAME = "Doe^Jane"


def make_uid(*names):
    return generate_uid(entropy_srcs=list(map(str, names)))


def make_dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def save_dataset(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(directory, voxels, patient="MRN4711", study=1, number=2, spacing=(3, 2, 2), origin=(0, 0, 0), **tags):
    """Write an axial series in shuffled files without an extension, and return its datasets in slice order."""
    datasets = []
    for index, pixels in enumerate(voxels):
        dataset = make_dataset(
            **{
                "SOPClassUID": CTImageStorage,
                "SOPInstanceUID": make_uid(patient, study, number, index),
                "SeriesInstanceUID": make_uid(patient, study, number),
                "StudyInstanceUID": make_uid(patient, study),
                "FrameOfReferenceUID": make_uid(patient, study, "frame"),
                "PatientID": patient,
                "PatientName": PATIENT_NAME,
                "Modality": "CT",
                "SeriesNumber": number,
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "ImagePositionPatient": [origin[0], origin[1], origin[2] + index * spacing[0]],
                "PixelSpacing": list(spacing[1:]),
                "SliceThickness": spacing[0],
                **dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"], ""),
                **dict.fromkeys(["StudyDate", "StudyTime"], ""),
            }
            | tags
        )
        dataset.file_meta = FileMetaDataset()
        dataset.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
        save_dataset(directory / f"IM{number}-{index * 7 % len(voxels)}-{index}", dataset)
        datasets.append(dataset)
    return datasets


def write_seg(path, series, masks, segmentation_type="BINARY"):
    """Write `masks`, by segment name, with highdicom."""
    import highdicom
    from pydicom.sr.codedict import codes

    code = codes.SCT.Organ
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL") for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack(list(masks.values()), axis=-1)
    uid = make_uid(series[0].SeriesInstanceUID, path.name)
    seg = highdicom.seg.Segmentation(
        series, pixels, segmentation_type, descriptions, uid, 99, f"{uid[:50]}1", 1, *"abcd"
    )
    return save_dataset(path, seg)


def write_rtstruct(path, series, contours):
    """Write `contours`, a list of (N, 3) polygons by structure name, numbered in reverse order."""
    first = series[0]
    study = make_dataset(RTReferencedSeriesSequence=[make_dataset(SeriesInstanceUID=first.SeriesInstanceUID)])
    numbers = range(len(contours), 0, -1)
    dataset = make_dataset(
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=make_uid(first.SeriesInstanceUID, path.name),
        SeriesInstanceUID=make_uid(first.SeriesInstanceUID, "contours"),
        StudyInstanceUID=first.StudyInstanceUID,
        PatientID=first.PatientID,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            make_dataset(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            make_dataset(ROINumber=n, ROIName=name) for n, name in zip(numbers, contours, strict=True)
        ],
        ROIContourSequence=[
            make_dataset(
                ReferencedROINumber=number,
                ContourSequence=[
                    make_dataset(
                        ContourGeometricType="CLOSED_PLANAR", ContourData=np.round(polygon, 4).ravel().tolist()
                    )
                    for polygon in polygons
                ],
            )
            for number, polygons in zip(numbers, contours.values(), strict=True)
        ][::-1],
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return save_dataset(path, dataset)


def trace_box(box, spacing=(3, 2, 2)):
    """Return one rectangle per slice around the voxels of `box`, for a series at the origin."""
    (top, bottom), (left, right) = ((extent.start - 0.5, extent.stop - 0.5) for extent in box[1:])
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return [np.array([(x, y, z) for x, y in corners]) * spacing[::-1] for z in range(box[0].start, box[0].stop)]
