/* Runs a kernel's programs on torch's threads, without the GIL, and raises their errors. */

extern void *PyEval_SaveThread(void), *PyErr_NoMemory(void), *PyExc_IndexError;
extern void PyEval_RestoreThread(void *), PyErr_SetString(void *, const char *);
extern int PyErr_CheckSignals(void);
extern void *malloc(__SIZE_TYPE__), free(void *);
extern long clock(void);

/* The OpenMP runtime that torch has loaded. A second one would fight it for the cores. */
#define WEAK extern __attribute__((weak))
WEAK void GOMP_parallel(void (*)(void *), void *, unsigned threads, unsigned flags);
WEAK int omp_get_thread_num(void), omp_get_num_threads(void);

enum { PARALLEL_WORK = 8192 }; /* vector operations that pay for waking the other threads */
enum { POLL_WORK = 1 << 24, POLL_MICROSECONDS = 50000 };

/* One call from Python. */
typedef struct {
    i64 threads;
    void *python;
    long polled;
    _Atomic int stopped, out_of_memory;
    const char *_Atomic bad_index;
} Call;

/* One thread's part in a call. */
typedef struct {
    Call *call;
    int is_caller;
    i64 work; /* done since it last looked for a signal */
    char *tiles;
} Thread;

typedef struct {
    void (*program)(Thread *, const i64 *arguments, i32 number);
    i64 tile_bytes;
    i64 work; /* of one program, roughly. 0 keeps the programs in order, on one thread. */
} Kernel;

typedef struct {
    Call *call;
    const Kernel *kernel;
    i64 programs;
    const i64 *arguments;
    int is_parallel;
} Launch;

INLINE i64 cdiv(i64 n, i64 block) { return (n + block - 1) / block; }

INLINE Call enter(i64 threads) { return (Call){threads, PyEval_SaveThread()}; }

INLINE void leave(Call *call) {
    PyEval_RestoreThread(call->python);
    if (call->bad_index) PyErr_SetString(PyExc_IndexError, call->bad_index);
    if (call->out_of_memory) PyErr_NoMemory();
}

INLINE void fail(Thread *thread, const char *message) {
    thread->call->bad_index = message;
    thread->call->stopped = 1;
}

/* Let Python run its signal handlers. That waits for the GIL, so it is done seldom. */
static __attribute__((noinline, unused)) void poll_signals(Call *call) {
    long now = clock();
    if (now - call->polled < POLL_MICROSECONDS) return;
    call->polled = now;
    PyEval_RestoreThread(call->python);
    if (PyErr_CheckSignals()) call->stopped = 1;
    call->python = PyEval_SaveThread();
}

/* Whether to give up, after `work` more. */
INLINE int interrupted(Thread *thread, i64 work) {
    if (__builtin_expect((thread->work += work) > POLL_WORK, 0)) {
        thread->work = 0;
        if (thread->is_caller) poll_signals(thread->call);
    }
    return thread->call->stopped;
}

INLINE char *align(char *memory) { return (char *)(((u64)memory + 63) & ~63ull); }

/* A thread takes the same programs in every launch, so their data stays in its cache. */
static void run_share(void *data) {
    const Launch *job = data;
    const i64 own = job->is_parallel ? omp_get_thread_num() : 0;
    const i64 threads = job->is_parallel ? omp_get_num_threads() : 1;
    const i64 first = (job->programs * own + threads - 1) / threads;
    const i64 end = (job->programs * (own + 1) + threads - 1) / threads;
    char *memory = malloc(job->kernel->tile_bytes + 64);
    if (!memory) job->call->stopped = job->call->out_of_memory = 1;
    Thread thread = {job->call, own == 0, 0, align(memory)};
    for (i64 number = first; number < end && !job->call->stopped; number++)
        job->kernel->program(&thread, job->arguments, number);
    free(memory);
}

static void launch(Call *call, const Kernel *kernel, i64 programs, const i64 *arguments) {
    const int is_large = programs > 1 && (f64)programs * kernel->work >= PARALLEL_WORK;
    Launch job = {call, kernel, programs, arguments, is_large && call->threads > 1 && GOMP_parallel};
    if (job.is_parallel)
        GOMP_parallel(run_share, &job, call->threads, 0);
    else
        run_share(&job);
}

/* What Python calls. The words are the threads, the programs, and the kernel's arguments. */
void run_kernel(const Kernel *kernel, const i64 *words) {
    Call call = enter(words[0]);
    launch(&call, kernel, words[1], words + 2);
    leave(&call);
}

/* The first of a stepped loop's slots that none of its carries points into. */
INLINE char *free_slot(char *slot, i64 bytes, int count, char *const *carries) {
    for (int i = 0; i < count; i++)
        if ((u64)carries[i] - (u64)slot < (u64)bytes) slot += bytes, i = -1;
    return slot;
}

INLINE void copy(char *to, const char *from, i64 bytes) {
    if (bytes) __builtin_memcpy(to, from, bytes); /* an empty tensor's address is null */
}
