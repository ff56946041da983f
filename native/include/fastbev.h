/* libfastbev: cameras in, bird's-eye view (BEV) out.
 *
 * Frames: the ego frame has x forward, y left, z up, in metres, with the ground at z = 0. A camera
 * frame has x right, y down, z forward. Pixel centres are at integers. Matrices are row-major.
 *
 * Every call that can fail returns a status and leaves the reason in fastbev_last_error(). The
 * library never aborts or prints. Handles are immutable and may be shared among threads. Work on a
 * CUDA device is queued on the caller's stream, and a handle must outlive that work and any CUDA
 * graph that captured it. The first use of a handle in each way (device, stream, direction, layout)
 * may prepare tables; after that a call allocates nothing and does not synchronise.
 */
#ifndef FASTBEV_H
#define FASTBEV_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define FASTBEV_API __attribute__((visibility("default")))
#else
#define FASTBEV_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define FASTBEV_ABI_VERSION 1

#define FASTBEV_MAX_CAMERAS 64
#define FASTBEV_MAX_SIDE 32768        /* rows or columns of an image, a feature map or a grid */
#define FASTBEV_MAX_HEIGHTS 1024      /* of a grid */
#define FASTBEV_MAX_CELLS 67108864    /* heights x rows x columns of a grid */
#define FASTBEV_MAX_SAMPLES 134217728 /* in one plan, at 16 bytes each */

/* ---- Status ---------------------------------------------------------------------------------- */

typedef int32_t fastbev_status;
enum {
  FASTBEV_OK = 0,
  FASTBEV_INVALID_ARGUMENT = 1,
  FASTBEV_UNSUPPORTED = 2, /* this build or this machine cannot do it */
  FASTBEV_OUT_OF_ORDER = 3,
  FASTBEV_OUT_OF_MEMORY = 4,
  FASTBEV_BAD_FORMAT = 5, /* damaged, or written by a newer release */
  FASTBEV_IO_ERROR = 6,
  FASTBEV_CUDA_ERROR = 7,
  FASTBEV_INTERNAL_ERROR = 8,
  FASTBEV_SHORT_WORKSPACE = 9,
  FASTBEV_DEGRADED = 10, /* a frame's result can be used, but lacks something */
  FASTBEV_ENGINE_ERROR = 11,
  FASTBEV_MISMATCH = 12 /* a bundle does not give its reference results */
};

/* Why this thread's latest failed call failed. Never null. */
FASTBEV_API const char* fastbev_last_error(void);

/* ---- This install ---------------------------------------------------------------------------- */

FASTBEV_API const char* fastbev_version(void);
FASTBEV_API int32_t fastbev_abi_version(void);

/* "avx512", "avx2", "neon" or "baseline". The environment variable FASTBEV_CPU lowers it. */
FASTBEV_API const char* fastbev_cpu_kernels(void);

/* The cores this process may use, or the environment variable FASTBEV_THREADS. */
FASTBEV_API int32_t fastbev_cpu_threads(void);

/* What the CUDA kernels were compiled for, such as "80,87,90"; empty in a CPU-only build. */
FASTBEV_API const char* fastbev_cuda_architectures(void);

/* FASTBEV_UNSUPPORTED, a count of 0 and the reason when CUDA cannot be used. */
FASTBEV_API fastbev_status fastbev_cuda_device_count(int32_t* count);

typedef struct fastbev_device_info {
  char name[256];
  int32_t compute_capability; /* 87 on an Orin */
  int32_t multiprocessors;
  int64_t memory_bytes;
  int64_t l2_bytes;
} fastbev_device_info;

FASTBEV_API fastbev_status fastbev_cuda_device_info(int32_t device, fastbev_device_info* info);

/* ---- Tensors --------------------------------------------------------------------------------- */

#define FASTBEV_HOST (-1) /* as a device; CUDA devices count from 0 */
#define FASTBEV_MAX_RANK 6

enum {
  FASTBEV_FLOAT32 = 0,
  FASTBEV_FLOAT16 = 1,
  FASTBEV_BFLOAT16 = 2,
  FASTBEV_UINT8 = 3,
  FASTBEV_INT32 = 4 /* for indices */
};

/* A view of the caller's memory, used in place. Strides count elements, so planar, channels-last
 * and pitched buffers are all described alike. An output may not overlap itself or an input. */
typedef struct fastbev_tensor {
  void* data;
  int32_t dtype;
  int32_t device;
  int32_t rank;
  int64_t shape[FASTBEV_MAX_RANK];
  int64_t strides[FASTBEV_MAX_RANK];
} fastbev_tensor;

/* A cudaStream_t. Null is the default stream. Work on the host ignores it and is synchronous. */
typedef void* fastbev_stream;

/* A streaming copy of rank-1 tensors, by a kernel: its rate is the floor for all the others. */
FASTBEV_API fastbev_status fastbev_copy_kernel(const fastbev_tensor* from, const fastbev_tensor* to,
                                               fastbev_stream stream);

/* ---- Geometry. Zero a struct, then set what you need. ---------------------------------------- */

/* Each with what its `distortion` holds. */
enum {
  FASTBEV_LENS_PINHOLE = 0,       /* k1 k2 p1 p2 k3 k4 k5 k6 */
  FASTBEV_LENS_FISHEYE = 1,       /* k1 k2 k3 k4 */
  FASTBEV_LENS_UNIFIED = 2,       /* k1 k2 p1 p2 xi */
  FASTBEV_LENS_DOUBLE_SPHERE = 3, /* xi alpha */
  FASTBEV_LENS_POLYNOMIAL = 4     /* k1..k8, for a radius of k1 t + k2 t^2 + ... at the angle t */
};
enum {
  FASTBEV_PLACED_BY_POSE = 0,
  FASTBEV_PLACED_BY_HOMOGRAPHY = 1,
  FASTBEV_PLACED_BY_PROJECTION = 2 /* only in a fastbev_calibration */
};

typedef struct fastbev_lens {
  int32_t model;
  double fx, fy, cx, cy;
  double distortion[16]; /* the model's numbers, as above; the rest 0 */
  double fov_deg;        /* the full cone that the lens sees, or 0 for no limit */
} fastbev_lens;

typedef struct fastbev_camera {
  const char* name; /* for messages; may be null */
  int32_t width, height;
  fastbev_lens lens;
  int32_t placement;
  double ego_from_camera[12]; /* 3x4, when placed by pose */
  double ray_from_ground[9];  /* 3x3 at any scale, when placed by homography; height 0 only */
  int32_t mirror_x, mirror_y; /* non-zero in a flipped image: u = cx - fx x, v = cy - fy y */
  double padding[4];          /* unseen pixels at the left, top, right and bottom */
  const uint8_t* mask;        /* height x width, 0 is hidden; may be null */
} fastbev_camera;

typedef struct fastbev_rig {
  const fastbev_camera* cameras;
  int32_t camera_count;
  double footprint[4]; /* the vehicle: x min, x max, y min, y max; all 0 for none */
} fastbev_rig;

/* Cell (row i, column j) is centred at x0 + (j + 0.5) cell, y0 + (i + 0.5) cell. */
typedef struct fastbev_grid {
  double x0, y0, cell;
  int32_t rows, columns;
  const double* heights; /* null, with a count of 0, is the ground alone */
  int32_t height_count;
} fastbev_grid;

/* Identifies a rig and a grid, to about seven decimal places. Names do not count. */
FASTBEV_API fastbev_status fastbev_fingerprint(const fastbev_rig* rig, const fastbev_grid* grid,
                                               uint64_t* fingerprint);

/* ---- Plans: which pixels feed which cell ----------------------------------------------------- */

enum { FASTBEV_BILINEAR = 0, FASTBEV_NEAREST = 1 };
enum {
  FASTBEV_OVERLAP_MEAN = 0,
  FASTBEV_OVERLAP_FIRST = 1,
  FASTBEV_OVERLAP_LAST = 2,
  FASTBEV_OVERLAP_BLEND = 3
};

typedef struct fastbev_plan fastbev_plan;

typedef struct fastbev_plan_options {
  int32_t feature_height, feature_width; /* each map spans its camera's whole image */
  int32_t sampling;
  int32_t overlap;
} fastbev_plan_options;

typedef struct fastbev_plan_info {
  fastbev_plan_options options;
  int32_t cameras, heights, rows, columns;
  int64_t samples;
  uint64_t fingerprint; /* of the rig and grid; compare with fastbev_fingerprint after loading */
  uint64_t checksum;    /* of the whole plan */
  size_t stored_bytes;
} fastbev_plan_info;

FASTBEV_API fastbev_status fastbev_plan_build(const fastbev_rig* rig, const fastbev_grid* grid,
                                              const fastbev_plan_options* options,
                                              fastbev_plan** plan);
FASTBEV_API void fastbev_plan_destroy(fastbev_plan* plan); /* null is allowed */

FASTBEV_API fastbev_status fastbev_plan_describe(const fastbev_plan* plan, fastbev_plan_info* info);

/* Writes 1 for each seen cell and 0 for the others. size must be heights x rows x columns. */
FASTBEV_API fastbev_status fastbev_plan_seen(const fastbev_plan* plan, uint8_t* seen, size_t size);

/* Saving writes a temporary file and renames it. size must be the plan's stored_bytes. */
FASTBEV_API fastbev_status fastbev_plan_save(const fastbev_plan* plan, const char* path);
FASTBEV_API fastbev_status fastbev_plan_load(const char* path, fastbev_plan** plan);
FASTBEV_API fastbev_status fastbev_plan_to_bytes(const fastbev_plan* plan, void* bytes,
                                                 size_t size);
FASTBEV_API fastbev_status fastbev_plan_from_bytes(const void* bytes, size_t size,
                                                   fastbev_plan** plan);

/* features (B, N, C, h, w) to bev (B, Z * C, Y, X), of one type and on one device. Every cell is
 * written; an unseen one is 0. uint8 rounds to nearest, ties to even. */
FASTBEV_API fastbev_status fastbev_plan_project(const fastbev_plan* plan,
                                                const fastbev_tensor* features,
                                                const fastbev_tensor* bev, fastbev_stream stream);

/* The transpose of fastbev_plan_project, for floating types. The same bits on every run. */
FASTBEV_API fastbev_status fastbev_plan_project_backward(const fastbev_plan* plan,
                                                         const fastbev_tensor* bev_gradient,
                                                         const fastbev_tensor* feature_gradient,
                                                         fastbev_stream stream);

/* ---- Surround view: raw frames to a picture -------------------------------------------------- */

typedef struct fastbev_view fastbev_view;

typedef struct fastbev_view_options {
  int32_t balance;         /* non-zero: even out exposure and colour, from each frame's seams */
  int32_t antialias;       /* non-zero: supersample where a cell covers many pixels */
  uint8_t unseen_color[3]; /* in the images' channel order */
} fastbev_view_options;

/* The grid has one height. The picture has forward up and left on the left, so it is
 * grid.columns high and grid.rows wide. */
FASTBEV_API fastbev_status fastbev_view_build(const fastbev_rig* rig, const fastbev_grid* grid,
                                              const fastbev_view_options* options,
                                              fastbev_view** view);
FASTBEV_API void fastbev_view_destroy(fastbev_view* view); /* null is allowed */

/* One (H, W, 3) uint8 image for each camera, in the rig's order, to a (height, width, 3) picture.
 * An image whose data is null is a dropped camera: other cameras fill in, the rest is unseen. */
FASTBEV_API fastbev_status fastbev_view_render(const fastbev_view* view,
                                               const fastbev_tensor* images, int32_t image_count,
                                               const fastbev_tensor* picture,
                                               fastbev_stream stream);

/* Writes 1 for each picture pixel that is seen by a camera whose bit is set in cameras. */
FASTBEV_API fastbev_status fastbev_view_seen(const fastbev_view* view, uint64_t cameras,
                                             uint8_t* seen, size_t size);

/* ---- Memory, streams and events, so that a caller needs no CUDA toolkit ---------------------- */

typedef void* fastbev_event; /* a cudaEvent_t */

/* Memory on a CUDA device, or pinned host memory when pinned is non-zero. */
FASTBEV_API fastbev_status fastbev_cuda_allocate(int32_t device, size_t size, int32_t pinned,
                                                 void** memory);
FASTBEV_API void fastbev_cuda_free(void* memory); /* null is allowed */

/* Queues a copy between any two of host, pinned and device memory. */
FASTBEV_API fastbev_status fastbev_cuda_copy(int32_t device, void* to, const void* from,
                                             size_t size, fastbev_stream stream);

FASTBEV_API fastbev_status fastbev_stream_create(int32_t device, fastbev_stream* stream);
FASTBEV_API fastbev_status fastbev_stream_synchronize(int32_t device, fastbev_stream stream);
FASTBEV_API void fastbev_stream_destroy(fastbev_stream stream);

FASTBEV_API fastbev_status fastbev_event_create(int32_t device, fastbev_event* event);
FASTBEV_API fastbev_status fastbev_event_record(int32_t device, fastbev_event event,
                                                fastbev_stream stream);
/* Waits for stop, then gives the time since start. */
FASTBEV_API fastbev_status fastbev_event_elapsed(fastbev_event start, fastbev_event stop,
                                                 float* milliseconds);
FASTBEV_API void fastbev_event_destroy(fastbev_event event);

/* ---- The two-call form, for one camera ------------------------------------------------------- */

/* Sets the process-wide matrix, which takes output (column, row, 1) to an input pixel; where
 * w <= 0 the output is unseen. Both calls are thread-safe and synchronous, and return 0 or a
 * status. */
FASTBEV_API int fastbev_init(const float* h_matrix);

/* Bilinear, on planar (C, H, W) float32 in host or device memory. in_c must equal out_c. */
FASTBEV_API int fastbev_project(const float* input, float* output, int in_h, int in_w, int in_c,
                                int out_h, int out_w, int out_c);

#ifdef __cplusplus
}
#endif

#endif /* FASTBEV_H */
