/* NCCL's C interface, as nccl.h declares it. Each call prints its arguments and reports that it is in progress. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;

static int communicator, depth, state;

static int launched(void *given, void *stream) {
    fflush(stdout);
    if (given != &communicator || stream == NULL) return INVALID_ARGUMENT;
    return state = IN_PROGRESS;
}

void break_network(void) { state = REMOTE_ERROR; }
int ncclGetVersion(int *version) { *version = 22809; return SUCCESS; }
const char *ncclGetErrorString(int result) { return "mock"; }
int ncclGroupStart(void) { depth++; return SUCCESS; }
int ncclGroupEnd(void) { depth--; return state == IN_PROGRESS ? IN_PROGRESS : SUCCESS; }

int ncclGetUniqueId(Id *id) {
    memset(id, 0, sizeof *id);
    id->bytes[0] = 5;
    id->bytes[127] = 9;
    return SUCCESS;
}

int ncclCommInitRankConfig(void **made, int ranks, Id id, int rank, Config *config) {
    printf("init ranks=%d rank=%d id=%d..%d magic=%x blocking=%d\n", ranks, rank, id.bytes[0], id.bytes[127],
           config->magic, config->blocking);
    return launched(*made = &communicator, made);
}

int ncclCommGetAsyncError(void *given, int *result) {
    *result = state;
    if (state == IN_PROGRESS) state = SUCCESS;
    return given == &communicator ? SUCCESS : INVALID_ARGUMENT;
}

int ncclCommAbort(void *given) {
    printf("abort depth=%d\n", depth);
    return given == &communicator ? SUCCESS : INVALID_ARGUMENT;
}

int ncclSend(int64_t *from, size_t count, int type, int peer, void *given, void *stream) {
    printf("send peer=%d count=%zu type=%d first=%d\n", peer, count, type, (int)*from);
    return launched(given, stream);
}

int ncclRecv(void *to, size_t count, int type, int peer, void *given, void *stream) {
    printf("recv peer=%d count=%zu type=%d\n", peer, count, type);
    return launched(given, stream);
}

int ncclAllGather(void *from, void *to, size_t count, int type, void *given, void *stream) {
    printf("all_gather count=%zu type=%d\n", count, type);
    return launched(given, stream);
}

int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, void *given, void *stream) {
    printf("reduce_scatter count=%zu type=%d op=%d\n", count, type, op);
    return launched(given, stream);
}

int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *given, void *stream) {
    printf("all_reduce count=%zu type=%d op=%d\n", count, type, op);
    return launched(given, stream);
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, void *given, void *stream) {
    printf("broadcast count=%zu type=%d root=%d\n", count, type, root);
    return launched(given, stream);
}
