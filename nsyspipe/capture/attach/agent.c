/* The agent: two sleeping threads inside a server's GPU process, which agent.py talks to.
 *
 * It listens on the abstract socket "nsyspipe.PID", for its own user and root. One packet is one message:
 *
 *   status                 -> "PROTOCOL HAS_GIL PROFILER\0VARIABLES"
 *   attach\0VARIABLES      starts nsys's CUDA injection, then answers as `status` does
 *   hold ROUND GAP_US LIMIT_MS
 *                          takes the GIL, first letting go of it for GAP_US if it is held already
 *                          -> "held ROUND", and once the GPU has nothing left to do "drained ROUND WAITED_US"
 *
 * The GIL is given back when the connection closes or stays silent for LIMIT_MS, so no client can keep it by dying.
 * An agent stays until its process ends, and later releases of nsyspipe will meet it: only add to this protocol.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PROTOCOL = 1, MAX_PACKET = 32768, SILENCE_MS = 5000, CUPTI_FLUSH_FORCED = 1 };

static const char *profiler = "absent"; /* then "attached" or "failed" */
static char variables[MAX_PACKET];      /* NAME=VALUE\0..., kept so that a later capture finds the session */
static size_t variables_size;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the next two */
static int client = -1;
static long round_to_drain; /* 0 when there is none */
static pthread_cond_t drain_wanted = PTHREAD_COND_INITIALIZER;

/* Neither Python's headers nor CUDA's need be installed: their functions are looked up by name. */
static struct {
    int (*is_initialized)(void);
    int (*ensure)(void);
    void (*release)(int);
} python;

static int has_gil(void) {
    python.is_initialized = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    python.ensure = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    python.release = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int free_threaded = dlsym(RTLD_DEFAULT, "PyUnstable_Module_SetGIL") != NULL;
    return python.is_initialized && python.ensure && python.release && !free_threaded;
}

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Waits for the work of every GPU that the process uses, creating no context. Returns how long that took. */
static long wait_for_gpus(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!cuda)
        return 0;
    int (*count_devices)(int *) = dlsym(cuda, "cuDeviceGetCount");
    int (*get_state)(int, unsigned *, int *) = dlsym(cuda, "cuDevicePrimaryCtxGetState");
    int (*retain)(void **, int) = dlsym(cuda, "cuDevicePrimaryCtxRetain");
    int (*release)(int) = dlsym(cuda, "cuDevicePrimaryCtxRelease_v2");
    int (*set_current)(void *) = dlsym(cuda, "cuCtxSetCurrent");
    int (*synchronize)(void) = dlsym(cuda, "cuCtxSynchronize");
    int devices = 0, active;
    long waited = 0;
    unsigned flags;
    void *context;
    if (count_devices && get_state && retain && release && set_current && synchronize)
        count_devices(&devices);
    for (int device = 0; device < devices; device++) {
        if (get_state(device, &flags, &active) || !active || retain(&context, device))
            continue;
        set_current(context);
        long began = now_us();
        synchronize();
        waited += now_us() - began;
        set_current(NULL);
        release(device);
    }
    dlclose(cuda);
    return waited;
}

/* A collective that waits for a held peer never drains, so the waiting is not done by the thread with the GIL. */
static void *drain(void *unused) {
    pthread_setname_np(pthread_self(), "nsyspipe-drain");
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!round_to_drain)
            pthread_cond_wait(&drain_wanted, &lock);
        long round = round_to_drain;
        round_to_drain = 0;
        pthread_mutex_unlock(&lock);
        char reply[64];
        int size = snprintf(reply, sizeof reply, "drained %ld %ld", round, wait_for_gpus());
        pthread_mutex_lock(&lock);
        if (client >= 0)
            send(client, reply, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
    return unused;
}

/* setenv may free the array that another thread's getenv is reading, so a new one takes its place instead. */
static int add_variables(void) {
    size_t present = 0, count = 0;
    while (environ && environ[present])
        present++;
    char **merged = calloc(variables_size + present + 1, sizeof *merged);
    if (!merged)
        return 0;
    for (char *entry = variables; entry < variables + variables_size; entry += strlen(entry) + 1)
        merged[count++] = entry;
    memcpy(merged + count, environ, present * sizeof *merged);
    __atomic_store_n(&environ, merged, __ATOMIC_RELEASE);
    return 1;
}

struct cupti_search {
    const char *injection; /* NULL once it has been passed */
    const char *found;
};

/* Libraries come in the order of loading. PyTorch's copy of CUPTI is older than nsys's library, and is not in use. */
static int find_cupti(struct dl_phdr_info *library, size_t unused, void *data) {
    struct cupti_search *search = data;
    if (search->injection && !strcmp(library->dlpi_name, search->injection))
        search->injection = NULL;
    else if (!search->injection && strstr(library->dlpi_name, "/libcupti"))
        search->found = library->dlpi_name;
    return search->found != NULL;
}

/* CUPTI has described the GPUs in a buffer of this thread's, which it would hand over only at the first stop. If the
 * launching thread filled its own 10 MB before that, nsys would meet kernels of a GPU that it does not know, and crash
 * with "Can't find UUID for CUDA device". Nothing is being recorded yet, so the server need not be still for this. */
static void deliver_device_records(void *injection) {
    struct link_map *loaded;
    if (dlinfo(injection, RTLD_DI_LINKMAP, &loaded))
        return;
    struct cupti_search search = {loaded->l_name, NULL};
    void *cupti = dl_iterate_phdr(find_cupti, &search) ? dlopen(search.found, RTLD_NOW | RTLD_NOLOAD) : NULL;
    int (*flush)(unsigned) = cupti ? dlsym(cupti, "cuptiActivityFlushAll") : NULL;
    if (flush)
        flush(CUPTI_FLUSH_FORCED);
    if (cupti)
        dlclose(cupti);
}

static void attach(const char *given, size_t size) {
    if (variables_size) /* the profiler can be loaded only once */
        return;
    memcpy(variables, given, variables_size = size);
    const char *path = add_variables() ? getenv("CUDA_INJECTION64_PATH") : NULL;
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    /* It crashes where there is no driver. A driver that is loaded later finds the variables and calls it itself. */
    int has_driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL;
    int attached = initialize && (!has_driver || initialize() == 1);
    if (attached)
        deliver_device_records(library);
    profiler = attached ? "attached" : "failed";
}

static void converse(int peer) {
    static char packet[MAX_PACKET + 64];
    int holding = 0, gil_state = 0, limit_ms = SILENCE_MS;
    long round, gap_us;
    ssize_t size;
    while (poll(&(struct pollfd){peer, POLLIN, 0}, 1, limit_ms) > 0 && (size = recv(peer, packet, MAX_PACKET - 1, 0)) > 0) {
        packet[size] = 0;
        if (sscanf(packet, "hold %ld %ld %d", &round, &gap_us, &limit_ms) == 3) {
            if (limit_ms <= 0 || !has_gil() || !python.is_initialized())
                break;
            if (holding && gap_us) {
                python.release(gil_state);
                holding = 0;
                usleep(gap_us);
            }
            if (!holding)
                gil_state = python.ensure();
            holding = 1;
            send(peer, packet, sprintf(packet, "held %ld", round), MSG_NOSIGNAL | MSG_DONTWAIT);
            pthread_mutex_lock(&lock);
            round_to_drain = round;
            pthread_cond_signal(&drain_wanted);
            pthread_mutex_unlock(&lock);
            continue;
        }
        if (!strcmp(packet, "attach") && size > (ssize_t)sizeof "attach")
            attach(packet + sizeof "attach", size - sizeof "attach");
        size = sprintf(packet, "%d %d %s", PROTOCOL, has_gil(), profiler) + 1;
        memcpy(packet + size, variables, variables_size);
        send(peer, packet, size + variables_size, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
    if (holding)
        python.release(gil_state);
}

static void set_client(int peer) {
    pthread_mutex_lock(&lock);
    client = peer;
    round_to_drain = 0;
    pthread_mutex_unlock(&lock);
}

static void *listen_for_clients(void *unused) {
    pthread_setname_np(pthread_self(), "nsyspipe-agent");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(address.sun_path + 1, "nsyspipe.%d", getpid());
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    pthread_t drainer;
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, 16) || pthread_create(&drainer, NULL, drain, NULL)) {
        close(listener);
        return unused;
    }
    for (;;) {
        int peer = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (peer < 0) {
            if (errno == EBADF || errno == ENOTSOCK) /* the program has closed all its files */
                return unused;
            sleep(1);
            continue;
        }
        struct ucred who;
        socklen_t size = sizeof who;
        if (!getsockopt(peer, SOL_SOCKET, SO_PEERCRED, &who, &size) && (who.uid == 0 || who.uid == geteuid())) {
            set_client(peer);
            converse(peer);
            set_client(-1);
        }
        shutdown(peer, SHUT_RDWR); /* a forked child may have a copy, which close alone would leave open */
        close(peer);
    }
}

__attribute__((constructor)) static void loaded(void) {
    /* `nsyspipe launch` preloads this into every program that the server runs, compilers included. */
    if (getenv("NSYSPIPE_PRELOADED") && !has_gil())
        return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* the server's signals must go to its own threads */
    pthread_t thread;
    if (!pthread_create(&thread, NULL, listen_for_clients, NULL))
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
