format: 1
footprint:
  x: [-1.0, 3.5]
  y: [-0.9, 0.9]
cameras:
  front:
    width: 480
    height: 160
    lens: {model: pinhole, fx: 378.0, fy: 378.0, cx: 244.14999999999998, cy: 36.650000000000006}
    ego_from_camera:
      translation: [1.7, 0.0, 1.5]
      rotation:
      - [0.0, 0.0, 1.0]
      - [-1.0, 0.0, 0.0]
      - [0.0, -1.0, 0.0]
  front_right:
    width: 480
    height: 160
    lens: {model: pinhole, fx: 378.0, fy: 378.0, cx: 244.14999999999998, cy: 36.650000000000006}
    ego_from_camera:
      translation: [1.55, -0.5, 1.5]
      rotation:
      - [-0.8191520442889918, 0.0, 0.5735764363510462]
      - [-0.5735764363510462, 0.0, -0.8191520442889918]
      - [0.0, -1.0, 0.0]
  front_left:
    width: 480
    height: 160
    lens: {model: pinhole, fx: 378.0, fy: 378.0, cx: 244.14999999999998, cy: 36.650000000000006}
    ego_from_camera:
      translation: [1.55, 0.5, 1.5]
      rotation:
      - [0.8191520442889918, 0.0, 0.5735764363510462]
      - [-0.5735764363510462, 0.0, 0.8191520442889918]
      - [0.0, -1.0, 0.0]
  back:
    width: 480
    height: 160
    lens: {model: pinhole, fx: 243.0, fy: 243.0, cx: 244.14999999999998, cy: 36.650000000000006}
    ego_from_camera:
      translation: [0.0, 0.0, 1.6]
      rotation:
      - [1.2246467991473532e-16, 0.0, -1.0]
      - [1.0, 0.0, 1.2246467991473532e-16]
      - [0.0, -1.0, 0.0]
  back_left:
    width: 480
    height: 160
    lens: {model: pinhole, fx: 378.0, fy: 378.0, cx: 244.14999999999998, cy: 36.650000000000006}
    ego_from_camera:
      translation: [1.05, 0.5, 1.6]
      rotation:
      - [0.9396926207859084, 0.0, -0.3420201433256687]
      - [0.3420201433256687, 0.0, 0.9396926207859084]
      - [0.0, -1.0, 0.0]
  back_right:
    width: 480
    height: 160
    lens: {model: pinhole, fx: 378.0, fy: 378.0, cx: 244.14999999999998, cy: 36.650000000000006}
    ego_from_camera:
      translation: [1.05, -0.5, 1.6]
      rotation:
      - [-0.9396926207859084, 0.0, -0.3420201433256687]
      - [0.3420201433256687, 0.0, -0.9396926207859084]
      - [0.0, -1.0, 0.0]
