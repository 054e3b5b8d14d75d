/* Stands in for libnvidia-ml.so.1, on the node of the libcuda stand-in. */
#include <stdio.h>
#include <string.h>

#include "setting.h"

int nvmlInitWithFlags(unsigned flags) { return setting("STANDIN_NVMLINIT", 0); }

int nvmlShutdown(void) { return 0; }

const char *nvmlErrorString(int error) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "%s", getenv("STANDIN_KERNEL"));
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    static int handle;
    *device = &handle;
    int known = strlen(uuid) == 40 && !strncmp(uuid, setting("STANDIN_MIG", 0) ? "MIG-" : "GPU-", 4);
    return known ? 0 : 6;
}

int nvmlDeviceGetName(void *device, char *name, unsigned length) {
    snprintf(name, length, "Stand-in GPU");
    return 0;
}

/* The queries of health. STANDIN_QUERY makes them all fail with that code. */
static int answer(void) { return setting("STANDIN_QUERY", 0); }

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long *total_free_used) {
    total_free_used[0] = (unsigned long long)setting("STANDIN_TOTAL_MIB", 81559) << 20;
    total_free_used[1] = (unsigned long long)setting("STANDIN_FREE_MIB", 81000) << 20;
    total_free_used[2] = total_free_used[0] - total_free_used[1];
    return answer();
}

int nvmlDeviceGetUtilizationRates(void *device, unsigned *gpu_memory) {
    gpu_memory[0] = setting("STANDIN_UTILIZATION", 0);
    return answer();
}

int nvmlDeviceGetComputeMode(void *device, unsigned *mode) {
    *mode = setting("STANDIN_COMPUTE_MODE", 0);
    return answer();
}

int nvmlDeviceGetTotalEccErrors(void *device, unsigned kind, unsigned counter, unsigned long long *count) {
    int uncorrected_since_reset = kind == 1 && counter == 0;
    *count = uncorrected_since_reset ? setting("STANDIN_ECC", 0) : 7;
    return answer();
}

int nvmlDeviceGetRemappedRows(void *device, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 1;
    *pending = setting("STANDIN_REMAP_PENDING", 0);
    *failed = setting("STANDIN_REMAP_FAILED", 0);
    return answer();
}

int nvmlDeviceGetCurrentClocksEventReasons(void *device, unsigned long long *reasons) {
    *reasons = setting("STANDIN_CLOCK_EVENTS", 1);
    return answer();
}
