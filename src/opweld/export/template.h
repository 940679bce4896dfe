/* @NAME@, exported by opweld @VERSION@. Link with @NAME@.o, libm and pthreads.
 * For @TARGET@. */
#ifndef OPWELD_EXPORT_@NAME@_H
#define OPWELD_EXPORT_@NAME@_H

#include <stdint.h>

#ifndef OPWELD_TYPES_1
#define OPWELD_TYPES_1

/* DLPack's own header serves if it is installed, or was included before this one. */
#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1 } DLDeviceType;
typedef enum {
    kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6
} DLDataTypeCode;
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code; uint8_t bits; uint16_t lanes; } DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for a contiguous tensor */
    uint64_t byte_offset;
} DLTensor;
#endif

#define OPWELD_MOST_AXES @MOST_AXES@

typedef int32_t OpweldStatus;
enum {
@STATUSES@
};

typedef struct OpweldExecutor OpweldExecutor;
typedef struct OpweldStream OpweldStream;
#endif

#ifdef __cplusplus
extern "C" {
#endif

@DECLARATIONS@

#ifdef __cplusplus
}
#endif
#endif
