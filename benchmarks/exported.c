/* Runs exported MiniLM, Silero and mv. It is both C99 and C++.
 *
 *     exported WEIGHTS_FOLDER SECONDS CASE...
 *
 * A case is a path whose last part starts with the export's name. CASE.in0 and so on are read, and
 * CASE.out0 and so on are written: int64s for the dtype's code and bits, the rank and the sizes, and
 * then the elements. Each case is also repeated for SECONDS, and its median time printed. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "Minilm.h"
#include "Mv.h"
#include "Silero.h"

#define MOST_TENSORS 5
#define MOST_CALLS 100000

typedef struct {
    const char *name;
    int inputs, outputs;
    OpweldStatus (*shapes)(DLTensor *);
    OpweldStatus (*plan)(DLTensor *, uint64_t *, OpweldExecutor **);
    OpweldStatus (*run)(void *, uint64_t, OpweldExecutor *, OpweldStream *);
    void (*destroy)(OpweldExecutor *);
    const char *(*error)(void);
    OpweldStatus (*load)(const char *);
    void (*unload)(void);
} Export;

#define ADAPT(Name, ...)                                                                    \
    static OpweldStatus shapes##Name(DLTensor *t) { return Name##GetOutputShapes(__VA_ARGS__); } \
    static OpweldStatus plan##Name(DLTensor *t, uint64_t *size, OpweldExecutor **executor) {     \
        return Name##GetWorkspaceSize(__VA_ARGS__, size, executor);                              \
    }
#define CALLS(Name)                                                                               \
    shapes##Name, plan##Name, Name, Name##DestroyExecutor, Name##GetLastError, Name##LoadWeights, \
        Name##Unload

ADAPT(Minilm, t, t + 1, t + 2, t + 3)
ADAPT(Silero, t, t + 1, t + 2, t + 3, t + 4)
ADAPT(Mv, t, t + 1, t + 2, 0)

static const Export EXPORTS[] = {
    {"Minilm", 3, 1, CALLS(Minilm)}, {"Silero", 3, 2, CALLS(Silero)}, {"Mv", 2, 1, CALLS(Mv)}};
#define EXPORT_COUNT 3

static void check(const Export *e, OpweldStatus status) {
    if (status != OPWELD_OK) {
        fprintf(stderr, "%s: status %d: %s\n", e->name, (int)status, e->error());
        exit(1);
    }
}

static size_t bytes_of(const DLTensor *t) {
    size_t bytes = t->dtype.bits / 8;
    for (int axis = 0; axis < t->ndim; axis++) bytes *= (size_t)t->shape[axis];
    return bytes;
}

static FILE *open_tensor(const char *stem, const char *side, int number, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s%d", stem, side, number);
    FILE *file = fopen(path, mode);
    if (!file) {
        perror(path);
        exit(1);
    }
    return file;
}

static void read_tensor(FILE *file, DLTensor *t) {
    int64_t head[3];
    if (fread(head, 8, 3, file) != 3) exit(1);
    t->device.device_type = kDLCPU;
    t->dtype.code = (uint8_t)head[0];
    t->dtype.bits = (uint8_t)head[1];
    t->dtype.lanes = 1;
    t->ndim = (int32_t)head[2];
    if (fread(t->shape, 8, t->ndim, file) != (size_t)t->ndim) exit(1);
    t->data = malloc(bytes_of(t));
    if (fread(t->data, 1, bytes_of(t), file) != bytes_of(t)) exit(1);
    fclose(file);
}

static void write_tensor(FILE *file, const DLTensor *t) {
    int64_t head[3] = {t->dtype.code, t->dtype.bits, t->ndim};
    fwrite(head, 8, 3, file);
    fwrite(t->shape, 8, t->ndim, file);
    fwrite(t->data, 1, bytes_of(t), file);
    fclose(file);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_case(const Export *e, const char *stem, double seconds, OpweldStream *stream) {
    static double times[MOST_CALLS];
    int64_t shapes[MOST_TENSORS][OPWELD_MOST_AXES];
    DLTensor t[MOST_TENSORS], *outputs = t + e->inputs;
    memset(t, 0, sizeof t);
    for (int i = 0; i < MOST_TENSORS; i++) {
        t[i].shape = shapes[i];
        t[i].ndim = OPWELD_MOST_AXES;
    }
    for (int i = 0; i < e->inputs; i++) read_tensor(open_tensor(stem, "in", i, "rb"), t + i);
    check(e, e->shapes(t));
    for (int i = 0; i < e->outputs; i++) outputs[i].data = malloc(bytes_of(outputs + i));

    uint64_t size;
    OpweldExecutor *executor;
    check(e, e->plan(t, &size, &executor));
    void *workspace = malloc(size);
    check(e, e->run(workspace, size, executor, stream));
    e->destroy(executor);
    check(e, MvSynchronizeStream(stream));
    for (int i = 0; i < e->outputs; i++) write_tensor(open_tensor(stem, "out", i, "wb"), outputs + i);

    int calls = 0;
    for (double end = now() + seconds, began; (began = now()) < end && calls < MOST_CALLS;) {
        check(e, e->plan(t, &size, &executor));
        check(e, e->run(workspace, size, executor, NULL));
        e->destroy(executor);
        times[calls++] = now() - began;
    }
    qsort(times, calls, sizeof *times, ascending);
    printf("%g\n", times[calls / 2]);
    free(workspace);
    for (int i = 0; i < MOST_TENSORS; i++) free(t[i].data);
}

int main(int count, char **arguments) {
    OpweldStream *stream;
    check(EXPORTS + 2, MvCreateStream(&stream));
    for (const Export *e = EXPORTS; e < EXPORTS + EXPORT_COUNT; e++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s.weights", arguments[1], e->name);
        check(e, e->load(path));
    }
    for (int i = 3; i < count; i++)
        for (const Export *e = EXPORTS; e < EXPORTS + EXPORT_COUNT; e++)
            if (!strncmp(strrchr(arguments[i], '/') + 1, e->name, strlen(e->name)))
                run_case(e, arguments[i], atof(arguments[2]), stream);
    check(EXPORTS + 2, MvDestroyStream(stream));
    for (const Export *e = EXPORTS; e < EXPORTS + EXPORT_COUNT; e++) e->unload();
    return 0;
}
