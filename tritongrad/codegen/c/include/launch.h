/* Runs a kernel's programs on torch's threads, without the GIL, and raises their errors. */

extern void *PyEval_SaveThread(void), *PyErr_NoMemory(void), *PyImport_ImportModule(const char *);
extern void *PyErr_Occurred(void), *PyObject_CallMethod(void *, const char *, const char *, ...);
extern void PyEval_RestoreThread(void *), Py_DecRef(void *);
extern int PyErr_CheckSignals(void);
extern void *malloc(__SIZE_TYPE__), free(void *);
extern long clock(void);
extern int sched_yield(void);

/* The OpenMP runtime that torch has loaded. A second one would fight it for the cores. */
#define WEAK extern __attribute__((weak))
WEAK void GOMP_parallel(void (*)(void *), void *, unsigned threads, unsigned flags);
WEAK int omp_get_thread_num(void), omp_get_num_threads(void);

/* The vector operations that pay for waking the other threads, and for using those that are awake. */
enum { PARALLEL_WORK = 8192, TEAM_WORK = 4096 };
enum { PATIENT_SPINS = 1000 };
enum { POLL_WORK = 1 << 24, POLL_MICROSECONDS = 50000 };

typedef struct Call Call;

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
    const Kernel *kernel;
    i64 programs;
    const i64 *arguments;
} Launch;

/* A host loop. It returns the index that it stopped at. */
typedef i64 Loop(Call *, const i64 *words);

/* One call from Python. */
struct Call {
    i64 threads;
    void *python;
    long polled;
    _Atomic int stopped, out_of_memory;
    const char *_Atomic report; /* of a failed check */
    i64 team; /* the threads that stand by for a host loop's launches, if any do */
    ALIGNED Launch current;
    _Atomic i64 posted;           /* the team's launches so far */
    ALIGNED _Atomic i64 finished; /* and the other threads' shares of them */
};

INLINE i64 cdiv(i64 n, i64 block) { return (n + block - 1) / block; }

INLINE Call enter(i64 threads) { return (Call){GOMP_parallel ? threads : 1, PyEval_SaveThread()}; }

/* Python knows the class of the error. Ctrl-C, if it came first, stands. */
static __attribute__((noinline, cold)) void raise_failure(const char *report) {
    void *checks = PyErr_Occurred() ? 0 : PyImport_ImportModule("tritongrad.ir.check_errors");
    if (checks) Py_DecRef(PyObject_CallMethod(checks, "fail", "s", report)), Py_DecRef(checks);
}

INLINE void leave(Call *call) {
    PyEval_RestoreThread(call->python);
    if (call->report) raise_failure(call->report);
    if (call->out_of_memory) PyErr_NoMemory();
}

INLINE void fail(Thread *thread, const char *report) {
    thread->call->report = report;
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
static void run_share(Call *call, Launch job, i64 own, i64 threads) {
    const i64 end = cdiv(job.programs * (own + 1), threads);
    char *memory = malloc(job.kernel->tile_bytes + 64);
    if (!memory) call->stopped = call->out_of_memory = 1;
    Thread thread = {call, own == 0, 0, align(memory)};
    for (i64 number = cdiv(job.programs * own, threads); number < end && !call->stopped; number++)
        job.kernel->program(&thread, job.arguments, number);
    free(memory);
}

static void run_own_share(void *call) {
    run_share(call, ((Call *)call)->current, omp_get_thread_num(), omp_get_num_threads());
}

/* The thread that it waits for may need this very core. */
INLINE void await(_Atomic i64 *counter, i64 count) {
    for (i64 spins = 0; *counter < count; spins++) {
        if (spins > PATIENT_SPINS) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

INLINE int is_shared(Call *call, const Kernel *kernel, i64 programs, i64 least) {
    return call->threads > 1 && programs > 1 && (f64)programs * kernel->work >= least;
}

static void launch(Call *call, const Kernel *kernel, i64 programs, const i64 *arguments) {
    const Launch job = {kernel, programs, arguments};
    if (!is_shared(call, kernel, programs, call->team ? TEAM_WORK : PARALLEL_WORK))
        return run_share(call, job, 0, 1);
    call->current = job;
    if (!call->team) return GOMP_parallel(run_own_share, call, call->threads, 0);
    const i64 launches = ++call->posted;
    run_share(call, job, 0, call->team);
    await(&call->finished, launches * (call->team - 1));
}

typedef struct {
    Call *call;
    Loop *loop;
    const i64 *words;
    i64 last_index;
} Teamwork;

static void lead_or_follow(void *data) {
    Teamwork *work = data;
    Call *call = work->call;
    if (omp_get_thread_num() == 0) {
        call->team = omp_get_num_threads();
        work->last_index = work->loop(call, work->words);
        call->current.kernel = 0;
        call->posted++;
        return;
    }
    for (i64 launches = 1; await(&call->posted, launches), call->current.kernel; launches++) {
        run_own_share(call);
        call->finished++;
    }
}

/* Runs `loop` in one parallel region, where a launch takes a quarter of the time. */
INLINE i64 with_team(Call *call, Loop *loop, const i64 *words) {
    Teamwork work = {call, loop, words};
    GOMP_parallel(lead_or_follow, &work, call->threads, 0);
    return work.last_index;
}

/* What Python calls. The words are the threads, the programs, and the kernel's arguments. */
void run_kernel(const Kernel *kernel, const i64 *words) {
    Call call = enter(words[0]);
    launch(&call, kernel, words[1], words + 2);
    leave(&call);
}

i64 run_loop(Loop *loop, const i64 *words) {
    Call call = enter(words[0]);
    const i64 last_index = loop(&call, words + 1);
    leave(&call);
    return last_index;
}

/* The first of a host loop's slots that none of its carries points into. */
INLINE char *free_slot(char *slot, i64 bytes, int count, char *const *carries) {
    slot = align(slot), bytes &= -64;
    for (int i = 0; i < count; i++)
        if ((u64)carries[i] - (u64)slot < (u64)bytes) slot += bytes, i = -1;
    return slot;
}

INLINE void copy(char *to, const char *from, i64 bytes) {
    if (bytes) __builtin_memcpy(to, from, bytes); /* an empty tensor's address is null */
}
