/* libfastbev's view transforms beyond a fixed plan. The rules at the top of fastbev.h hold here.
 *
 * An optional tensor is left out by a null pointer or a rank of 0. A tensor marked "rows" needs a
 * stride of 1 along its channels. One sample of a batch may span fewer than 2^31 elements.
 * Coordinates, weights and depths are float32 or have the type of the data that they weigh. Every
 * result and every gradient has the same bits on every run.
 */
#ifndef FASTBEV_OPERATORS_H
#define FASTBEV_OPERATORS_H

#include "fastbev.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FASTBEV_MAX_LIVE_HEIGHTS 128 /* of a grid whose geometry is done on each call */
#define FASTBEV_MAX_DEPTHS 512
#define FASTBEV_MAX_LEVELS 16
#define FASTBEV_MAX_TERMS 1073741824 /* in one call of fastbev_pool */

/* Scratch memory on the tensors' device. If it is too small, a call does nothing, sets size to
 * what it needs and returns FASTBEV_SHORT_WORKSPACE. The need depends only on shapes and device. */
typedef struct fastbev_workspace {
  void* data;
  size_t size;
} fastbev_workspace;

/* ---- Calibration that changes with every sample ---------------------------------------------- */

#define FASTBEV_OPTICS 17

/* What stays the same while a camera moves or its image is transformed, for the optics below: the
 * lens model and its valid range, then the edges of the unpadded image, its width and its height.
 */
FASTBEV_API fastbev_status fastbev_camera_optics(const fastbev_camera* camera,
                                                 float optics[FASTBEV_OPTICS]);

/* Float32 tensors on the features' device, which the host never reads. B may be 1 for any batch. A
 * camera whose matrices are singular or not finite sees nothing. */
typedef struct fastbev_calibration {
  /* By pose: ego_from_camera, (B, N, 3, 4). By projection: ray_from_ego, (B, N, 3, 4). By
   * homography: ray_from_ground, (B, N, 3, 3). A pinhole sees rays with a positive third entry. */
  int32_t placement;
  fastbev_tensor matrices;
  fastbev_tensor intrinsics;         /* (B, N, 2, 3), from the lens's plane to pixels; optional */
  fastbev_tensor optics;             /* (B, N, FASTBEV_OPTICS); optional */
  fastbev_tensor masks;              /* (B, N, H, W) uint8 in image pixels, 0 is hidden; optional */
  int32_t image_height, image_width; /* without optics, the lenses are ideal pinholes this size */
  double footprint[4];               /* as in fastbev_rig */
} fastbev_calibration;

typedef struct fastbev_live_plan {
  fastbev_calibration calibration;
  fastbev_grid grid;
  int32_t sampling;
  int32_t overlap; /* any but FASTBEV_OVERLAP_BLEND */
} fastbev_live_plan;

/* As fastbev_plan_project, with the geometry done inside the kernel. */
FASTBEV_API fastbev_status fastbev_live_project(const fastbev_live_plan* plan,
                                                const fastbev_tensor* features,
                                                const fastbev_tensor* bev, fastbev_stream stream);

/* seen is (B, Z, Y, X) uint8. */
FASTBEV_API fastbev_status fastbev_live_seen(const fastbev_live_plan* plan,
                                             const fastbev_tensor* seen, fastbev_stream stream);

/* Both gradients are rows. */
FASTBEV_API fastbev_status fastbev_live_project_backward(const fastbev_live_plan* plan,
                                                         const fastbev_tensor* bev_gradient,
                                                         const fastbev_tensor* feature_gradient,
                                                         fastbev_workspace* workspace,
                                                         fastbev_stream stream);

/* calibration_gradient is (B, N, 5, 4) float32. Its first three rows start with the gradient of
 * the matrices, and the next two with that of the intrinsics; the rest is 0. */
FASTBEV_API fastbev_status fastbev_live_calibration_backward(
    const fastbev_live_plan* plan, const fastbev_tensor* features,
    const fastbev_tensor* bev_gradient, const fastbev_tensor* calibration_gradient,
    fastbev_workspace* workspace, fastbev_stream stream);

/* A plan from samples worked out by the caller, in rising order of cell. */
typedef struct fastbev_sample {
  int32_t cell; /* (z * rows + y) * columns + x */
  int32_t camera;
  double x, y;   /* in the feature map, clamped to it */
  double weight; /* 0 to 1 */
} fastbev_sample;

/* Of shape it reads the options, cameras, heights, rows and columns. */
FASTBEV_API fastbev_status fastbev_plan_from_samples(const fastbev_plan_info* shape,
                                                     const fastbev_sample* samples, size_t count,
                                                     fastbev_plan** plan);

/* ---- Warp: a BEV moved by ego motion --------------------------------------------------------- */

typedef struct fastbev_motion {
  fastbev_tensor now_from_before; /* (B or 1, 3, 4) float32 */
  fastbev_grid grid;              /* its heights are not read */
  int32_t sampling;
} fastbev_motion;

/* (B, C, Y, X) to the same. A cell that was off the grid before is 0. */
FASTBEV_API fastbev_status fastbev_warp(const fastbev_motion* motion, const fastbev_tensor* before,
                                        const fastbev_tensor* now, fastbev_stream stream);

/* seen is (B, 1, Y, X) uint8, and 1 where a cell was on the grid before. */
FASTBEV_API fastbev_status fastbev_warp_seen(const fastbev_motion* motion,
                                             const fastbev_tensor* seen, fastbev_stream stream);

/* Both gradients are rows. */
FASTBEV_API fastbev_status fastbev_warp_backward(const fastbev_motion* motion,
                                                 const fastbev_tensor* now_gradient,
                                                 const fastbev_tensor* before_gradient,
                                                 fastbev_workspace* workspace,
                                                 fastbev_stream stream);

/* ---- Sampling at given positions ------------------------------------------------------------- */

typedef struct fastbev_positions {
  fastbev_tensor xy; /* (B, Y, X, 2), from -1 to 1 across the map; one not finite gives 0 */
  int32_t sampling;  /* nearest rounds ties to even */
  int32_t border;    /* non-zero: the edge repeats outside the map; otherwise that is 0 */
  int32_t corners;   /* non-zero: -1 and 1 are the centres of the outer pixels, not their edges */
} fastbev_positions;

/* (B, C, h, w) to (B, C, Y, X). */
FASTBEV_API fastbev_status fastbev_resample(const fastbev_positions* positions,
                                            const fastbev_tensor* input,
                                            const fastbev_tensor* output, fastbev_stream stream);

/* Both gradients are rows. */
FASTBEV_API fastbev_status fastbev_resample_backward(const fastbev_positions* positions,
                                                     const fastbev_tensor* output_gradient,
                                                     const fastbev_tensor* input_gradient,
                                                     fastbev_workspace* workspace,
                                                     fastbev_stream stream);

/* xy_gradient is (B, Y, X, 2) float32. */
FASTBEV_API fastbev_status
fastbev_resample_positions_backward(const fastbev_positions* positions, const fastbev_tensor* input,
                                    const fastbev_tensor* output_gradient,
                                    const fastbev_tensor* xy_gradient, fastbev_stream stream);

/* ---- Deformable sampling --------------------------------------------------------------------- */

typedef struct fastbev_level {
  int32_t height, width, start; /* its pixels lie row by row, straight after the last level's */
} fastbev_level;

/* Q queries, M heads, L levels, P points. Samples are bilinear, with 0 outside a map.
 *
 * Without anchors, N is 1 and locations are (u, v) from 0 to 1 across each level. With them, point
 * p lies at anchor p mod A, moved by its location in that level's pixels, and a query is the mean
 * over the cameras that see it. */
typedef struct fastbev_deformation {
  const fastbev_level* levels;
  int32_t level_count;
  fastbev_tensor locations; /* (B, Q, M, L, P, 2) */
  fastbev_tensor weights;   /* (B, Q, M, L, P) */
  fastbev_tensor anchors;   /* (B, N, Q, A, 2), from 0 to 1; optional */
  fastbev_tensor seen;      /* (B, N, Q) uint8; given with anchors */
} fastbev_deformation;

/* Rows (B, N, S, M, C) to rows (B, Q, M, C). */
FASTBEV_API fastbev_status fastbev_deform(const fastbev_deformation* deformation,
                                          const fastbev_tensor* values,
                                          const fastbev_tensor* output, fastbev_stream stream);

FASTBEV_API fastbev_status fastbev_deform_backward(const fastbev_deformation* deformation,
                                                   const fastbev_tensor* output_gradient,
                                                   const fastbev_tensor* value_gradient,
                                                   fastbev_workspace* workspace,
                                                   fastbev_stream stream);

FASTBEV_API fastbev_status fastbev_deform_points_backward(const fastbev_deformation* deformation,
                                                          const fastbev_tensor* values,
                                                          const fastbev_tensor* output_gradient,
                                                          const fastbev_tensor* location_gradient,
                                                          const fastbev_tensor* weight_gradient,
                                                          fastbev_stream stream);

/* ---- Splat: depth-weighted pooling ----------------------------------------------------------- */

/* The points along the ray through the centre of each feature pixel. Depth runs along the optical
 * axis of a pinhole, and along the ray itself for other lenses. A point from z_min up to z_max goes
 * to the nearest of the grid's heights, which must rise. */
typedef struct fastbev_frustum {
  const double* depths;
  int32_t depth_count;
  double z_min, z_max; /* may be infinite */
} fastbev_frustum;

/* Both write cells, (B, N, D, h, w) int32: (z * rows + y) * columns + x for each point, or -1 if
 * it is off the grid, hidden or in the footprint. The first works in float64 on the host. */
FASTBEV_API fastbev_status fastbev_rig_cells(const fastbev_rig* rig, const fastbev_grid* grid,
                                             const fastbev_frustum* frustum,
                                             const fastbev_tensor* cells);
FASTBEV_API fastbev_status fastbev_live_cells(const fastbev_calibration* calibration,
                                              const fastbev_grid* grid,
                                              const fastbev_frustum* frustum,
                                              const fastbev_tensor* cells, fastbev_stream stream);

/* Cells arranged once for many frames. cells is (1, N, D, h, w) on the host. */
typedef struct fastbev_splat_plan fastbev_splat_plan;

FASTBEV_API fastbev_status fastbev_splat_plan_build(const fastbev_tensor* cells, int32_t heights,
                                                    int32_t rows, int32_t columns,
                                                    fastbev_splat_plan** plan);
FASTBEV_API void fastbev_splat_plan_destroy(fastbev_splat_plan* plan); /* null is allowed */

/* Where the points go: a plan, or else cells (B or 1, N, D, h, w) on the features' device with the
 * grid's number of heights. A point whose cell is out of range is left out. */
typedef struct fastbev_splatting {
  const fastbev_splat_plan* plan;
  fastbev_tensor cells;
  int32_t heights;
} fastbev_splatting;

/* Rows (B, N, C, h, w), weighted by depth (B, N, D, h, w), summed into rows (B, Z * C, Y, X). With
 * a plan no workspace is needed. */
FASTBEV_API fastbev_status fastbev_splat(const fastbev_splatting* splatting,
                                         const fastbev_tensor* features,
                                         const fastbev_tensor* depth, const fastbev_tensor* bev,
                                         fastbev_workspace* workspace, fastbev_stream stream);

/* Either of the two results may be left out. */
FASTBEV_API fastbev_status fastbev_splat_backward(
    const fastbev_splatting* splatting, const fastbev_tensor* features, const fastbev_tensor* depth,
    const fastbev_tensor* bev_gradient, const fastbev_tensor* feature_gradient,
    const fastbev_tensor* depth_gradient, fastbev_stream stream);

/* ---- Pool: weighted sums of rows, by index --------------------------------------------------- */

/* Term i adds weights[weight_of[i]] * rows[row_of[i]] to sums[sum_of[i]]. The indices are (T)
 * int32, and one left out is i itself. A term with an index out of range is left out. */
typedef struct fastbev_terms {
  fastbev_tensor sum_of, row_of, weight_of;
  fastbev_tensor weights; /* (W); optional */
  int32_t sorted;         /* non-zero: sum_of never falls, which saves sorting it */
} fastbev_terms;

enum { FASTBEV_FAULT_RANGE = 1, FASTBEV_FAULT_ORDER = 2 };

/* Rows (R, C) to rows (S, C). faults, (1) int32 and optional, becomes 0 or the bits above. */
FASTBEV_API fastbev_status fastbev_pool(const fastbev_terms* terms, const fastbev_tensor* rows,
                                        const fastbev_tensor* sums, const fastbev_tensor* faults,
                                        fastbev_workspace* workspace, fastbev_stream stream);

/* dots (T) float32: each term's row times its row of sums, which gives its weight's gradient. */
FASTBEV_API fastbev_status fastbev_pool_dots(const fastbev_terms* terms, const fastbev_tensor* rows,
                                             const fastbev_tensor* sums, const fastbev_tensor* dots,
                                             fastbev_stream stream);

#ifdef __cplusplus
}
#endif

#endif /* FASTBEV_OPERATORS_H */
