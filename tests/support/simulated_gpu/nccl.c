/* NCCL, and what Horovod asks of CUDA's runtime, for ranks on one host whose "device memory" is the host's.
 *
 * As on a GPU, ncclAllReduce only queues a kernel, which waits for its peers for ever. It sums through a shared file.
 * SIMULATED_NCCL says what a peer's death does to a kernel that is waiting:
 *   socket      it hangs, NCCL reports ncclRemoteError, and later launches fail
 *   nvlink      it hangs, and NCCL notices nothing
 *   cuda-error  it ends without its sum, and every wait for the stream fails from then on
 * Aborting the communicator ends a kernel without its sum. Destroying it waits for the kernel.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 8, CHUNK = 65536, MAX_QUEUED = 1024 };
enum { NCCL_INT32 = 2, NCCL_FLOAT32 = 7, NCCL_FLOAT64 = 8 };
enum { NCCL_INVALID_ARGUMENT = 4, NCCL_REMOTE_ERROR = 6, CUDA_LAUNCH_FAILURE = 719 };

typedef union { int32_t integer; float real; double wide; } Word;
typedef struct { char path[128]; } Id;
typedef struct { const char *input; char *output; size_t count; int type; } Kernel;

static struct { atomic_long arrivals; Word chunks[MAX_RANKS][CHUNK]; } *shared;
static int rank, size, file;
static long meetings;
static Kernel queue[MAX_QUEUED];
static atomic_long launched, finished;
static atomic_int aborted, nccl_error, cuda_error;
static _Atomic double busy_until;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Each rank locks one byte of the file for as long as it lives. */
static struct flock lock_of(int owner) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = owner, .l_len = 1};
}

static void notice_deaths(void) {
    for (int peer = 0; peer < size; peer++) {
        struct flock lock = lock_of(peer);
        if (peer == rank || fcntl(file, F_GETLK, &lock) || lock.l_type != F_UNLCK) continue;
        if (!strcmp(getenv("SIMULATED_NCCL"), "socket")) nccl_error = NCCL_REMOTE_ERROR;
        if (!strcmp(getenv("SIMULATED_NCCL"), "cuda-error")) cuda_error = CUDA_LAUNCH_FAILURE;
    }
}

/* Returns 0 if the kernel has been ended instead. */
static int meet_peers(int watching) {
    meetings++;
    shared->arrivals++;
    while (shared->arrivals < meetings * size) {
        if (watching) notice_deaths();
        if (aborted || cuda_error) return 0;
        usleep(100);
    }
    return 1;
}

static void run(Kernel kernel) {
    while (now() < busy_until) usleep(1000);
    size_t width = kernel.type == NCCL_FLOAT64 ? 8 : 4;
    for (size_t first = 0; first < kernel.count; first += CHUNK) {
        size_t count = kernel.count - first < CHUNK ? kernel.count - first : CHUNK;
        for (size_t place = 0; place < count; place++)
            memcpy(&shared->chunks[rank][place], kernel.input + (first + place) * width, width);
        if (!meet_peers(1)) return;
        for (size_t place = 0; place < count; place++) {
            Word sum = {.wide = 0};
            for (int peer = 0; peer < size; peer++) {
                Word addend = shared->chunks[peer][place];
                if (kernel.type == NCCL_INT32) sum.integer += addend.integer;
                else if (kernel.type == NCCL_FLOAT64) sum.wide += addend.wide;
                else sum.real += addend.real;
            }
            memcpy(kernel.output + (first + place) * width, &sum, width);
        }
        if (!meet_peers(1)) return;
    }
}

static void *stream(void *unused) {
    for (;; finished++) {
        while (finished == launched) usleep(200);
        if (!aborted && !cuda_error) run(queue[finished % MAX_QUEUED]);
    }
}

/* For torch.cuda._sleep: no kernel starts before that has ended. */
void keep_device_busy(double seconds) { busy_until = now() + seconds; }

/* As an uncorrectable error of this rank's own GPU would. */
void fail_device(void) { cuda_error = CUDA_LAUNCH_FAILURE; }

int ncclGetUniqueId(Id *id) {
    strcpy(id->path, "nccl-XXXXXX");
    int made = mkstemp(id->path);
    return made < 0 || ftruncate(made, sizeof *shared) || close(made);
}

int ncclCommInitRank(void **communicator, int ranks, Id id, int own_rank) {
    struct flock lock = lock_of(own_rank);
    pthread_t thread;
    rank = own_rank;
    size = ranks;
    file = open(id.path, O_RDWR);
    fcntl(file, F_SETLK, &lock);
    *communicator = shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    meet_peers(0);
    unlink(id.path);
    return pthread_create(&thread, NULL, stream, NULL);
}

int ncclAllReduce(const void *input, void *output, size_t count, int type) {
    if (nccl_error) return nccl_error;
    if (type != NCCL_INT32 && type != NCCL_FLOAT32 && type != NCCL_FLOAT64) return NCCL_INVALID_ARGUMENT;
    queue[launched % MAX_QUEUED] = (Kernel){input, output, count, type};
    launched++;
    return 0;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
    *error = nccl_error;
    return 0;
}

int ncclCommAbort(void *communicator) {
    fputs("ncclCommAbort\n", stderr);
    aborted = 1;
    return 0;
}

int ncclCommDestroy(void *communicator) {
    while (finished < launched) usleep(200);
    return 0;
}

/* An event is the number of kernels that had been launched when it was recorded. */
int cudaEventCreateWithFlags(long **event, unsigned flags) { return !(*event = calloc(1, sizeof(long))); }

int cudaEventRecord(long *event, void *on_stream) {
    *event = on_stream ? launched : 0; /* torch's own stream computes at once */
    return 0;
}

int cudaEventSynchronize(long *event) {
    while (finished < *event) usleep(200);
    return cuda_error;
}

static _Thread_local int device;

int cudaSetDevice(int chosen) {
    device = chosen;
    return 0;
}

int cudaGetDevice(int *chosen) {
    *chosen = device;
    return 0;
}

/* Only torch's checks of device-side assertions ask, and they need none. */
int cudaGetDeviceCount(int *count) { return *count = 0; }

int cuCtxGetDevice(int *chosen) { return cudaGetDevice(chosen); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    *greatest = 0;
    return 0;
}

int cudaStreamCreateWithPriority(void **made, unsigned flags, int priority) { return !(*made = malloc(1)); }

int cudaStreamWaitEvent(void *on_stream, long *event, unsigned flags) { return 0; }
