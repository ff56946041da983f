"""URDF, and plain lists of cameras."""

import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from calibration.made_files import INFO, write
from scipy.spatial.transform import Rotation

from fastbev import Error, Fisheye, Pinhole, pose
from fastbev.calibration import import_rig
from fastbev.calibration.importers import read_calibration


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joint(parent, child, xyz="0 0 0", rpy="0 0 0", kind="fixed"):
    return (
        f'<link name="{child}"><visual><origin xyz="9 9 9"/></visual></link>\n'
        f'<joint name="to_{child}" type="{kind}"><parent link="{parent}"/><child link="{child}"/>'
        f'<origin xyz="{xyz}" rpy="{rpy}"/></joint>\n'
    )


def robot(*joints):
    return write(
        "car.urdf", f'\n<?xml version="1.0"?>\n<robot name="car">{"".join(joints)}</robot>'
    )


def placed(xyz, rpy):
    return pose(xyz, Rotation.from_euler("xyz", rpy).as_matrix())  # about fixed axes


OPTICAL = f"{-np.pi / 2} 0 {-np.pi / 2}"
GROUND = joint("base_link", "base_footprint", "0 0 -0.3")
ROOF = joint("base_link", "camera_bar", "1 0.1 1.2", "0.1 -0.05 0.7")
FRONT = joint("camera_bar", "front/camera_link", "0.3 0.2 0.1", "0.02 0.3 -0.4")
TRUE = (
    pose((0, 0, 0.3))
    @ placed((1, 0.1, 1.2), (0.1, -0.05, 0.7))
    @ placed((0.3, 0.2, 0.1), (0.02, 0.3, -0.4))
    @ placed((0, 0, 0), (-np.pi / 2, 0, -np.pi / 2))
)


def front(*joints, **options):
    rig = import_rig([robot(*joints), write("front.yaml", INFO)], **options)
    assert rig.names == ("front",)
    return rig[0].ego_from_camera


def test_a_chain_of_joints_with_or_without_an_optical_frame():
    optical = joint("front/camera_link", "front/camera_optical_link", rpy=OPTICAL)
    others = (
        joint("base_link", "wheel", rpy="90 0 0", kind="continuous")
        + joint("front/camera_link", "front_depth_optical_frame", rpy=OPTICAL)
        + joint("front/camera_link", "front_imu_optical_frame", rpy=OPTICAL)
        + '<transmission><joint name="to_wheel"/></transmission><gazebo><sensor:camera/></gazebo>'
    )
    np.testing.assert_allclose(front(GROUND, ROOF, FRONT), TRUE, atol=1e-12)
    np.testing.assert_allclose(front(optical, FRONT, others, ROOF, GROUND), TRUE, atol=1e-12)
    with pytest.raises(Error, match=r"relative to base_link.*--height M"):
        front(ROOF, FRONT)
    np.testing.assert_allclose(front(ROOF, FRONT, height=0.3), TRUE, atol=1e-12)


def test_links_of_other_names():
    joints = [each.replace("base_link", "chassis") for each in (ROOF, FRONT)]
    joints[1] = joints[1].replace("front/camera_link", "eye")
    with pytest.raises(Error, match=r"URDF is named as a camera.*chassis, camera_bar and eye"):
        front(*joints)
    found = front(*joints, rename={"eye": "front"}, base="chassis", height=0.3)
    np.testing.assert_allclose(found, TRUE, atol=1e-12)


def test_an_optical_frame_that_was_never_turned():
    joints = GROUND, ROOF, FRONT, joint("front/camera_link", "front_optical_frame")
    with pytest.raises(Error, match=r"upright only with body.*--axes"):
        front(*joints)
    np.testing.assert_allclose(front(*joints, axes="body"), TRUE, atol=1e-12)


ENTITIES = "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 9}">' for n in range(12))
BAD_URDF = {
    "to_camera_bar.*is revolute, not fixed": ROOF.replace("fixed", "revolute"),
    "angles are radians": ROOF.replace("0.7", "45"),
    "has ryp, expected": ROOF.replace("rpy", "ryp"),
    "xyz holds '0,1'": ROOF.replace("1 0.1", "1 0,1"),
    "is xacro.*xacro car.urdf": ROOF.replace("0.7", "${pi/4}"),
    "line 5 is xacro": '<xacro:include filename="more.xacro"/>',
    "both place camera_bar": ROOF + ROOF,
    "form a loop": joint("front/camera_link", "camera_bar"),
    "no joints lead from base_footprint": "",
    "not valid XML": "<link>",
    "32 levels": "<a>" * 100_000,
    "200000 elements": "<a/>" * 300_000,
}


@pytest.mark.parametrize("cause", BAD_URDF)
def test_a_bad_urdf_is_refused_quickly(cause):
    start = time.process_time()
    with pytest.raises(Error, match=cause):
        front(GROUND, BAD_URDF[cause], FRONT)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("entities", [ENTITIES, '<!ENTITY a12 SYSTEM "front.yaml">'])
def test_entities_are_not_expanded(entities):
    with pytest.raises(Error, match="declares an XML entity"):
        import_rig(write("a.xml", f"<!DOCTYPE robot [{entities}]><robot>&a12;</robot>"))


MOUNTS = {
    "front": (1.7, 0.1, 1.5, 1, 10, -2),
    "left": (0.9, 1.0, 1.1, -2, 25, 95),
    "rear": (-1.0, -0.2, 1.2, 0.5, 30, 178),
}
POSES = {
    name: pose(m[:3], roll_deg=m[3], pitch_deg=m[4], yaw_deg=m[5]) for name, m in MOUNTS.items()
}
K = [[1200.5, 0, 810.25], [0, 1190, 440], [0, 0, 1]]
LENS = Pinhole(1200.5, 1190, 810.25, 440, (-0.2, 0.05, 0.001, -0.002, 0.01))
OPTICS = {"width": 1600, "height": 900, "K": K, "dist_coeffs": list(LENS.distortion)}
TABLE = "name,width,height,fx,fy,cx,cy,k1,k2,k3,p1,p2,x,y,z,roll,pitch,yaw\n" + "".join(
    f"{name},1600,900,1200.5,1190,810.25,440,-0.2,0.05,0.01,0.001,-0.002,{str(m)[1:-1]}\n"
    for name, m in MOUNTS.items()
)


def assert_true(rig, names=tuple(MOUNTS)):
    assert rig.names == names
    for camera in rig:
        assert (camera.width, camera.height, camera.lens) == (1600, 900, LENS)
        np.testing.assert_allclose(camera.ego_from_camera, POSES[camera.name], atol=1e-9)


def xyzw(matrix):
    return Rotation.from_matrix(matrix[:3, :3]).as_quat().tolist()


def place(matrix):
    return matrix[:3, 3].tolist()


def named(keys, values):
    return dict(zip(keys, values, strict=True))


FORMS = {
    "nuScenes": lambda p, m: {"translation": place(p), "rotation": np.roll(xyzw(p), 1).tolist()},
    "SciPy": lambda p, m: {"position": place(p), "quaternion": xyzw(p)},
    "ROS": lambda p, m: {
        "pose": {"position": named("xyz", place(p)), "orientation": named("xyzw", xyzw(p))}
    },
    "matrix": lambda p, m: {"cam2ego": p.tolist(), "lidar2cam": np.eye(4).tolist()},
    "inverse": lambda p, m: {"T_cam_vehicle": np.linalg.inv(p)[:3].tolist()},
    "OpenCV": lambda p, m: {
        "rvec": cv2.Rodrigues(p[:3, :3].T.copy())[0].tolist(),
        "tvec": place(np.linalg.inv(p)),
    },
    "units": lambda p, m: {
        "position_mm": [1000 * x for x in m[:3]],
        "rpyRad": np.radians(m[3:]).tolist(),
    },
    "groups": lambda p, m: {"extrinsics": named(["x", "y", "z", "roll", "pitch", "yaw"], m)},
}


def listing(form, names=tuple(MOUNTS)):
    return {name: OPTICS | FORMS[form](POSES[name], MOUNTS[name]) for name in names}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_pose(form):
    cameras = listing(form)
    assert_true(import_rig(write("a.yaml", {"cameras": cameras})))
    assert_true(import_rig(write("a.json", [{"name": n, **c} for n, c in cameras.items()])))
    assert_true(import_rig(write("b.json", cameras)))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "Kameras, März\r\n\r\n" + TABLE.replace(",", ";").replace(".", ",") + ";;;\r\n",
        TABLE.replace(",", "\t").upper().replace("YAW", "Yaw (°)").replace("FX", "f_x [px]"),
        "\N{BYTE ORDER MARK}" + TABLE.replace("\n", ",\n"),
        TABLE.replace("yaw\n", "yaw\n-,px,px" + "," * 10 + "m,m,m,deg,deg,deg\n"),
    ],
    ids=["plain", "German", "tabs", "Excel", "units"],
)
def test_a_table(text):
    rename = {name: name for name in MOUNTS}
    assert_true(import_rig(write("a.csv", text), rename=rename))


def test_what_a_list_leaves_open_is_asked():
    for form, options in {
        "SciPy": {"quaternion": "xyzw"},
        "OpenCV": {"extrinsics": "camera_from_ego"},
    }.items():
        path = write("a.json", listing(form, ["left"]))
        with pytest.raises(Error, match=f"Add: --{next(iter(options))} "):
            import_rig(path)
        assert_true(import_rig(path, **options), ("left",))
        notes = read_calibration(write("a.json", listing(form)), {}).notes
        assert "is read with --{} {}".format(*next(iter(options.items()))) in notes[0]
    cameras = {
        name: OPTICS | {"xyz": [100 * x for x in m[:3]], "rpy": np.radians(m[3:]).tolist()}
        for name, m in MOUNTS.items()
    }
    with pytest.raises(Error, match=r"--angles deg\|rad") as caught:
        import_rig(write("a.json", cameras))
    assert "--unit UNIT" in str(caught.value)
    assert_true(import_rig("a.json", angles="rad", unit="cm"))


def test_axes_that_are_not_the_usual_ones_are_asked():
    body = {n: OPTICS | FORMS["ROS"](p @ pose(yaw_deg=0).T, None) for n, p in POSES.items()}
    with pytest.raises(Error, match="upright with --axes body"):
        import_rig(write("a.json", body))
    assert_true(import_rig("a.json", axes="body"))


def test_lenses_from_a_table_and_poses_from_a_urdf():
    table = write("a.csv", "camera,resolution,fx,fy,cx,cy,k1,k2,k3,k4\n")
    Path(table).write_text(table.read_text() + "front,640x480,300,310,320,240,0.1,0,0,0.01")
    with pytest.raises(Error, match="--lens MODEL"):
        import_rig([table, robot(GROUND, ROOF, FRONT)])
    (camera,) = import_rig([table, "car.urdf"], lens="fisheye")
    assert camera.lens == Fisheye(300, 310, 320, 240, (0.1, 0, 0, 0.01))
    np.testing.assert_allclose(camera.ego_from_camera, TRUE, atol=1e-12)


BAD_TABLES = {
    r"pitch is missing \(not read: pich": ("pitch", "pich"),
    "rear: yaw is missing": (" 178", ""),
    "dist1 is not read": ("k1", "dist1"),
    r"x \(in\) must be in m, cm or mm": (",x,", ",x (in),"),
    "too large an angle for radians": ("yaw", "yaw_rad"),
    "expected pixels, not millimetres": ("1200.5", "4.2"),
    "expected pixels from the top left": ("810.25", "0.51"),
    "line 2: fx is 1,200, where the comma": ("1200.5", '"1,200"'),
    "line 2: there are 19 values": ("1200.5", "1200,5"),
    r"k1 is '\(0.2\)'": ("-0.2,0.05", "(0.2),0.05"),
    "two cameras named 'left'": ("rear", "left"),
}


@pytest.mark.parametrize("cause", BAD_TABLES)
def test_a_bad_table_is_refused(cause):
    with pytest.raises(Error, match=cause):
        import_rig(write("a.csv", TABLE.replace(*BAD_TABLES[cause])))


@pytest.mark.parametrize("nested", [True, False])
def test_what_is_said_once_holds_for_every_camera(nested):
    lens = {"fx": 600, "fy": 600, "cx": 800, "cy": 450, "k1": 0.02}
    own = {"model": "pinhole", "size": "1601x901"}
    cameras = {
        "front": lens | {"xyz": [20, 0, 25], "pitch": 5, "yaw": 0},
        "rear": lens | {"xyz_m": [-1, 0, 1], "rpy": [0, 5, 3]} | own,
    }
    shared = {"model": "fisheye", "width": 1600, "height": 900, "name": "van", "date": "May"}
    shared |= {"units": {"length": "centimetres", "angle": "degrees"}}
    rig = import_rig(write("a.json", shared | ({"cameras": cameras} if nested else cameras)))
    assert [(type(c.lens), c.width) for c in rig] == [(Fisheye, 1600), (Pinhole, 1601)]
    np.testing.assert_allclose(rig[0].ego_from_camera, pose((0.2, 0, 0.25), pitch_deg=5), atol=1e-9)
    np.testing.assert_allclose(rig[1].ego_from_camera[:3, 3], (-1, 0, 1))
    with pytest.raises(Error, match="units is 'inches', expected"):
        import_rig(write("a.json", shared | {"units": "inches", "cameras": cameras}))


def test_a_type_may_name_the_lens_and_no_coefficient_is_dropped():
    camera = listing("matrix")["front"] | {"dist_coeffs": [0.02, 0.01]}
    for kind, lens in ("Fisheye", Fisheye), ("camera", Pinhole):
        assert type(import_rig(write("a.json", [camera | {"type": kind}]))[0].lens) is lens
    with pytest.raises(Error, match="p1 and dist_coeffs differ"):
        import_rig(write("a.json", [camera | {"p1": 0.01}]))


def test_small_angles_are_not_taken_for_degrees_because_those_are_upright():
    optical = {name: Rotation.from_matrix(p[:3, :3]).as_euler("xyz") for name, p in POSES.items()}
    cameras = {n: OPTICS | {"xyz": MOUNTS[n][:3], "rpy": a.tolist()} for n, a in optical.items()}
    path = write("a.json", cameras)
    with pytest.raises(Error, match=r"--angles is deg or rad\. Add"):
        import_rig(path)
    assert_true(import_rig(path, angles="rad", axes="optical"))
