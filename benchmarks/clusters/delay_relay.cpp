// A long cable, for kernels without netem: two TAP devices, each of which delivers what the other is given, later.
//
//     delay_relay DEVICE DEVICE MILLISECONDS
//
// It prints a line once the devices exist, and ends when its input closes, which removes them.

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;

struct Frame {
    Clock::time_point due;
    int device;
    std::string bytes;
};

static int make_device(const char* name) {
    ifreq request{};
    std::strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    // With these offloads a frame may hold 64 KB of TCP and needs no checksum, so there is less to do for each byte.
    request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
    const int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) || ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) {
        std::perror("cannot make a TAP device through /dev/net/tun");
        std::exit(1);
    }
    return device;
}

int main(int count, char** arguments) {
    if (count != 4) {
        std::fputs("usage: delay_relay DEVICE DEVICE MILLISECONDS\n", stderr);
        return 2;
    }
    pollfd watched[] = {
        {make_device(arguments[1]), POLLIN, 0}, {make_device(arguments[2]), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    const nanoseconds delay(static_cast<long long>(std::atof(arguments[3]) * 1e6));
    std::puts("ready");
    std::fflush(stdout);

    static char buffer[1 << 17];
    std::deque<Frame> frames;  // in the order in which they are due, as the delay is the same for all
    while (!watched[2].revents) {
        const nanoseconds left = frames.empty() ? std::chrono::hours(1) : frames.front().due - Clock::now();
        const long long wait = std::max<long long>(0, left.count());
        const timespec timeout{wait / 1'000'000'000, wait % 1'000'000'000};
        ppoll(watched, 3, &timeout, nullptr);
        for (int side : {0, 1}) {
            if (watched[side].revents & POLLERR) return 1;  // the device was deleted
            for (ssize_t size; watched[side].revents && (size = read(watched[side].fd, buffer, sizeof buffer)) > 0;)
                frames.push_back({Clock::now() + delay, watched[1 - side].fd, std::string(buffer, size)});
        }
        for (; !frames.empty() && frames.front().due <= Clock::now(); frames.pop_front()) {
            const Frame& frame = frames.front();
            // A device that is not up yet refuses the frame, which is then lost, as on a cable.
            [[maybe_unused]] const ssize_t written = write(frame.device, frame.bytes.data(), frame.bytes.size());
        }
    }
}
