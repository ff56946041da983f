/* A bundle's whole frame, from raw images to boxes, a map and named outputs. The rules at the top
 * of fastbev.h hold here, except that a pipeline has state: one thread at a time may use it.
 */
#ifndef FASTBEV_PIPELINE_H
#define FASTBEV_PIPELINE_H

#include "fastbev_stages.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FASTBEV_BUNDLE_FORMAT 3
#define FASTBEV_MAX_STAGES 32
#define FASTBEV_MIN_HISTORY_FRAMES 4
#define FASTBEV_MAX_HISTORY_FRAMES 128
#define FASTBEV_MESSAGE_SIZE 384
#define FASTBEV_CAN_VALUES 9

/* ---- Bundles --------------------------------------------------------------------------------- */

typedef struct fastbev_bundle fastbev_bundle;

/* Its pointers last as long as the bundle. */
typedef struct fastbev_bundle_info {
  const char* precision; /* "float32", "float16" or "int8" */
  const char* const* classes;
  const char* const* map_classes;
  int32_t class_count, map_class_count;
  int32_t max_boxes;      /* 0, with no classes, if no stage decodes */
  double history_seconds; /* how old a history the model wants; 0 if it takes none */
  fastbev_rig rig;        /* of the raw images, unless a pipeline is given another */
  fastbev_grid grid;      /* of the segmentation and the sight; zeros if there is none */
  const char* const* stages;
  const char* const* stage_kinds; /* "graph" or "reuse" for a stage that the engine runs */
  int32_t stage_count;
  int32_t reference_count;
} fastbev_bundle_info;

/* Both read and check the whole bundle. The second copies the bytes. */
FASTBEV_API fastbev_status fastbev_bundle_open(const char* path, fastbev_bundle** bundle);
FASTBEV_API fastbev_status fastbev_bundle_from_bytes(const void* bytes, size_t size,
                                                     fastbev_bundle** bundle);
/* Null is allowed. Pipelines keep what they need. */
FASTBEV_API void fastbev_bundle_close(fastbev_bundle* bundle);

FASTBEV_API fastbev_status fastbev_bundle_describe(const fastbev_bundle* bundle,
                                                   fastbev_bundle_info* info);

/* A dense tensor with a name. */
typedef struct fastbev_binding {
  const char* name;
  fastbev_tensor tensor;
} fastbev_binding;

/* The named outputs, in the model's order: float32 or int32, with null data. The list lasts as long
 * as the bundle. */
FASTBEV_API fastbev_status fastbev_bundle_outputs(const fastbev_bundle* bundle,
                                                  const fastbev_binding** outputs, int32_t* count);

/* Why the native engine cannot run a stage's graph, in text that lasts as long as the bundle. Null
 * if it can, or if the stage has no graph. */
FASTBEV_API fastbev_status fastbev_bundle_left_out(const fastbev_bundle* bundle, int32_t stage,
                                                   const char** reason);

/* The bytes of an entry, such as "manifest.json". */
FASTBEV_API fastbev_status fastbev_bundle_entry(const fastbev_bundle* bundle, const char* name,
                                                const void** bytes, size_t* size);

/* Reference frame `frame` of a camera, as packed RGB of the size that the bundle's rig gives. */
FASTBEV_API fastbev_status fastbev_bundle_reference_image(const fastbev_bundle* bundle,
                                                          int32_t frame, int32_t camera,
                                                          uint8_t* rgb, size_t size);

/* ---- Engines: what runs the graphs ----------------------------------------------------------- */

/* The struct and what it points to last only for the call of `load`; the tensors keep their
 * addresses until the graph is unloaded. */
typedef struct fastbev_graph {
  const char* name; /* of lower-case letters, digits and underscores */
  const void* onnx; /* standard operators, and no reference to a file */
  size_t onnx_size;
  const fastbev_binding *inputs, *outputs;
  int32_t input_count, output_count;
  int32_t device;
  fastbev_stream stream; /* on which every run must be queued */
} fastbev_graph;

/* load and run return 0, or else write why they failed into message, of FASTBEV_MESSAGE_SIZE bytes.
 * None may throw. The context must outlive the pipeline. */
typedef struct fastbev_engine {
  void* context;
  int32_t (*load)(void* context, const fastbev_graph* graph, void** loaded, char* message);
  int32_t (*run)(void* context, void* loaded, char* message);
  void (*unload)(void* context, void* loaded);
} fastbev_engine;

/* A null engine is the library's own, the native one, which runs the bundle's layer list. This
 * gives the same, with `other` for the graphs that the list leaves out. `other` may be null, and is
 * copied when a pipeline opens. The native engine is quick on a GPU of compute capability 8.0 or
 * later, where its frames are always replayed from a CUDA graph. */
FASTBEV_API fastbev_engine fastbev_native_engine(const fastbev_engine* other);

/* ---- Tracks ---------------------------------------------------------------------------------- */

typedef struct fastbev_track {
  int64_t id;                    /* from 0, and given to no other object until a reset */
  float box[FASTBEV_BOX_VALUES]; /* in the ego frame, with x, y, vx and vy smoothed */
  float score;                   /* a running mean of its boxes' */
  int32_t label;
  int32_t coasting;  /* non-zero: it has no box in this frame, and is predicted */
  float age, unseen; /* seconds since its first box, and since its last */
  float position_sigma, velocity_sigma; /* standard deviations along either axis, in m and m/s */
} fastbev_track;

/* Every pipeline has one of its own. This is for boxes from elsewhere. One thread at a time. */
typedef struct fastbev_tracker fastbev_tracker;

/* For up to max_boxes, at most FASTBEV_MAX_BOXES, in a frame. Nothing is allocated later. */
FASTBEV_API fastbev_status fastbev_tracker_open(int32_t max_boxes, fastbev_tracker** tracker);
/* Null is allowed. */
FASTBEV_API void fastbev_tracker_close(fastbev_tracker* tracker);
/* Forgets every track, and counts ids from 0 again. */
FASTBEV_API fastbev_status fastbev_tracker_reset(fastbev_tracker* tracker);

typedef struct fastbev_tracker_frame {
  int64_t stamp_ns;          /* one that does not rise ends every track */
  double world_from_ego[12]; /* 3x4 */
  int32_t box_count;
  const float* boxes; /* (box_count, FASTBEV_BOX_VALUES), finite, but NaN for an unknown velocity */
  const float* scores; /* from 0 to 1 */
  const int32_t* labels;
} fastbev_tracker_frame;

/* Gives the track of each box, in the boxes' order, and then those that coast. They last until the
 * next call. A refused frame changes nothing. */
FASTBEV_API fastbev_status fastbev_tracker_step(fastbev_tracker* tracker,
                                                const fastbev_tracker_frame* frame,
                                                const fastbev_track** tracks, int32_t* count);

/* ---- Pipelines ------------------------------------------------------------------------------- */

typedef struct fastbev_pipeline fastbev_pipeline;

/* How a bundle with a stage of the kind "reuse" runs its decoder and heads. */
enum {
  /* On the tiles that changed, or whole when that is cheaper, as it always is on the native engine.
   */
  FASTBEV_REUSE_ON = 0,
  FASTBEV_REUSE_OFF = 1,       /* whole; the tile graph is not loaded */
  FASTBEV_REUSE_ALL_TILES = 2, /* on every tile, as a test; other bundles refuse this */
  FASTBEV_REUSE_ALWAYS = 3     /* as FASTBEV_REUSE_ON, but the native engine skips tiles too */
};

/* Zero it, set the device, and then what else you need. */
typedef struct fastbev_pipeline_options {
  int32_t device;
  fastbev_stream stream;
  const fastbev_rig* rig; /* the actual cameras, in the order of a frame's; null for the bundle's */
  int32_t any_rig;        /* non-zero: accept a rig unlike the one that the model was trained on */
  float min_score;        /* boxes that score this or less are left out */
  int32_t history_frames; /* kept within the model's history time; 0 for 16 */
  int32_t timers;         /* non-zero: time each stage */
  int32_t cuda_graph;     /* non-zero: capture your engine too; needs a stream that is not null */
  int32_t device_images;  /* non-zero: no image will be on the host, so keep no room for uploads */
  int32_t reuse;
  double reuse_threshold_scale; /* on the bundle's thresholds of change; 0 for 1 */
  double reuse_max_age;         /* seconds; 0 for the bundle's */
} fastbev_pipeline_options;

typedef struct fastbev_frame {
  const fastbev_image* images; /* one for each camera; they must stay as they are until collected */
  int32_t image_count;
  int64_t stamp_ns;
  double world_from_ego[12]; /* 3x4 */
  /* Optional, 3x4 for each camera: where it was when it fired, in the ego frame at stamp_ns. */
  const double* ego_from_camera;
  /* Optional, FASTBEV_CAN_VALUES for BEVFormer: acceleration, rotation rate and velocity. */
  const double* can;
  int32_t negative_quaternion; /* for BEVFormer: non-zero if w of the pose's quaternion is < 0 */
  /* Optional: the images are read only after this event. Without it, host images must be whole at
   * the call, and device images once the pipeline's stream gets there. */
  fastbev_event ready;
} fastbev_frame;

enum {
  /* Faults, which make the status FASTBEV_DEGRADED. */
  FASTBEV_EVENT_CAMERA_LOST =
      1,                      /* an image is missing, unusable, black or frozen, or its pose bad */
  FASTBEV_EVENT_BAD_POSE = 2, /* the frame has no history and leaves none */
  FASTBEV_EVENT_BAD_CAN = 4,  /* zeros stood in for the readings */
  /* Reasons why the history was dropped. */
  FASTBEV_EVENT_TIME_GAP = 8,
  FASTBEV_EVENT_TIME_BACKWARD = 16,
  FASTBEV_EVENT_POSE_JUMP = 32,
  /* The velocities mean nothing. Set whenever history_age is 0, and no fault by itself. */
  FASTBEV_EVENT_NO_HISTORY = 256,
  /* A fault: the stamp is within 1 ms of the last, so probably not in nanoseconds. */
  FASTBEV_EVENT_BAD_STAMP = 512
};

/* In host memory that the pipeline owns, until the next frame is submitted. */
typedef struct fastbev_result {
  int64_t stamp_ns;
  int32_t box_count;
  const float* boxes; /* (box_count, FASTBEV_BOX_VALUES), with scores falling */
  const float* scores;
  const int32_t* labels;
  const uint8_t* segmentation; /* (map classes, Y, X) of 0, 1 or FASTBEV_LOST */
  const uint8_t* sight;        /* (Y, X) of FASTBEV_BLIND, FASTBEV_SEEN or FASTBEV_LOST */
  uint64_t cameras;            /* bit i is set if image i was used */
  uint32_t events;
  double history_age; /* seconds; 0 if there was none. The velocities are scaled for it */
  const float* stage_milliseconds;    /* for each of the bundle's stages; null without timers */
  int32_t tiles_computed, tile_count; /* both 0 if the bundle has no reuse */
  double work_share; /* the multiply-adds run in decoder and heads, over those of the full graph */
} fastbev_result;

/* Lays out all memory, loads the graphs and runs them once, so that the first frame is as quick as
 * any. The engine struct and the rig are copied. */
FASTBEV_API fastbev_status fastbev_pipeline_open(const fastbev_bundle* bundle,
                                                 const fastbev_engine* engine,
                                                 const fastbev_pipeline_options* options,
                                                 fastbev_pipeline** pipeline);
/* Waits for the frames in flight. Null is allowed. */
FASTBEV_API void fastbev_pipeline_close(fastbev_pipeline* pipeline);

/* Queues a frame, with no allocation and no wait; on the host it does the work. Two frames may be
 * in flight, and the second's upload from pinned memory then overlaps the first's work. An upload
 * from ordinary memory may wait, and with your own engine a frame that reuses waits once, for the
 * count of its tiles. After any status but FASTBEV_OK there is nothing to collect. */
FASTBEV_API fastbev_status fastbev_pipeline_submit(fastbev_pipeline* pipeline,
                                                   const fastbev_frame* frame);

/* Waits for the oldest frame in flight. With FASTBEV_DEGRADED the result can be used, and
 * fastbev_last_error() says what it lacks. With any other failure it is all zeros. */
FASTBEV_API fastbev_status fastbev_pipeline_collect(fastbev_pipeline* pipeline,
                                                    fastbev_result* result);

/* Submits and collects, with no other frame in flight. */
FASTBEV_API fastbev_status fastbev_pipeline_step(fastbev_pipeline* pipeline,
                                                 const fastbev_frame* frame,
                                                 fastbev_result* result);

/* A named output of the frame collected last, in host memory that lasts as the result's does. */
FASTBEV_API fastbev_status fastbev_pipeline_output(const fastbev_pipeline* pipeline,
                                                   const char* name, fastbev_tensor* output);

/* The tracks of the frame collected last, until the next is collected: that of each of its boxes,
 * in their order, and then those that coast. They end with whatever drops the history. Another
 * thread may call this during a submit. */
FASTBEV_API fastbev_status fastbev_pipeline_tracks(const fastbev_pipeline* pipeline,
                                                   const fastbev_track** tracks, int32_t* count);

/* Has every later frame keep its map's probabilities. It allocates, needs no frame in flight, and
 * ends the last result. */
FASTBEV_API fastbev_status fastbev_pipeline_keep_probabilities(fastbev_pipeline* pipeline);
/* Those of the frame collected last, in host memory that lasts as the result's does: float32
 * (map classes, Y, X), with NaN where the segmentation is FASTBEV_LOST. */
FASTBEV_API fastbev_status fastbev_pipeline_probabilities(const fastbev_pipeline* pipeline,
                                                          fastbev_tensor* probabilities);

/* Forgets the history, reused results and tracks: the next frame gets a fresh pipeline's result. */
FASTBEV_API fastbev_status fastbev_pipeline_reset(fastbev_pipeline* pipeline);

/* New calibration from the next frame on, for the same cameras in the same order, of the same
 * sizes and with the same footprint. It allocates, and takes milliseconds. A refused rig leaves the
 * old one in use. */
FASTBEV_API fastbev_status fastbev_pipeline_set_rig(fastbev_pipeline* pipeline,
                                                    const fastbev_rig* rig);

/* One of the manifest's tensors, on the pipeline's device, as the latest frame leaves it. It
 * refuses those that the native engine keeps in its own way, such as in INT8. */
FASTBEV_API fastbev_status fastbev_pipeline_tensor(const fastbev_pipeline* pipeline,
                                                   const char* name, fastbev_tensor* tensor);

/* A copy of any of the manifest's tensors on the host, in the manifest's type and shape, which take
 * `size` bytes. It waits for the frames in flight. */
FASTBEV_API fastbev_status fastbev_pipeline_read(const fastbev_pipeline* pipeline, const char* name,
                                                 void* values, size_t size);

/* A kernel of the native engine, or with no layers the rest of a stage. */
typedef struct fastbev_launch {
  const char *stage, *first_layer, *last_layer;
  int32_t layer_count;
  double microseconds;               /* when it is repeated by itself */
  int64_t bytes_read, bytes_written; /* each tensor once, and the weights */
} fastbev_launch;

/* Runs a frame, with no other in flight, times each launch that every frame has, and resets the
 * pipeline. The list lasts until the next call. */
FASTBEV_API fastbev_status fastbev_pipeline_profile(fastbev_pipeline* pipeline,
                                                    const fastbev_frame* frame,
                                                    const fastbev_launch** launches,
                                                    int32_t* count);

/* The size of the arena on the pipeline's device. Weights, plans and another engine's memory are
 * not in it. */
FASTBEV_API size_t fastbev_pipeline_arena_bytes(const fastbev_pipeline* pipeline);

/* ---- Verifying ------------------------------------------------------------------------------- */

typedef struct fastbev_verification {
  /* For each stage, its worst relative error against PyTorch; negative if it was not compared. */
  double errors[FASTBEV_MAX_STAGES];
  double tolerance;
  int32_t first_different; /* the stage that first passed the tolerance, or -1 */
} fastbev_verification;

/* Replays the reference frames through a pipeline of its own, which takes the device, stream and
 * cuda_graph of the options. A tile graph is held to the full one, and each of the native engine's
 * layers to its checksum and its twin. FASTBEV_MISMATCH, with the stage or layer named, if one
 * differs. */
FASTBEV_API fastbev_status fastbev_bundle_verify(const fastbev_bundle* bundle,
                                                 const fastbev_engine* engine,
                                                 const fastbev_pipeline_options* options,
                                                 fastbev_verification* verification);

#ifdef __cplusplus
}
#endif

#endif /* FASTBEV_PIPELINE_H */
