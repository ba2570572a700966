// A vector whose first N elements need no heap allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

namespace interop {

template <class T, uint32_t N>
class SmallVector {
public:
    SmallVector() noexcept {}
    SmallVector(const T* first, size_t count) {
        for (size_t i = 0; i < count; ++i) push_back(first[i]);
    }
    SmallVector(const SmallVector& other) {
        if (copy_whole(other)) return;
        for (const T& value : other) push_back(value);
    }
    SmallVector(SmallVector&& other) noexcept { take(other); }
    SmallVector& operator=(SmallVector other) noexcept {
        reset();
        take(other);
        return *this;
    }
    ~SmallVector() { reset(); }

    void push_back(T value) {
        if (size_ == capacity_) grow();
        new (data_ + size_++) T(std::move(value));
    }
    void pop_back() noexcept { data_[--size_].~T(); }

    size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }
    T& operator[](size_t i) noexcept { return data_[i]; }
    const T& operator[](size_t i) const noexcept { return data_[i]; }
    T& back() noexcept { return data_[size_ - 1]; }
    T* begin() noexcept { return data_; }
    T* end() noexcept { return data_ + size_; }
    const T* begin() const noexcept { return data_; }
    const T* end() const noexcept { return data_ + size_; }

private:
    T* local() noexcept { return reinterpret_cast<T*>(local_); }

    void reset() noexcept {
        while (size_) pop_back();
        if (data_ != local()) ::operator delete(data_);
        data_ = local();
        capacity_ = N;
    }

    static void relocate(T* from, T* to, uint32_t count) noexcept {
        for (uint32_t i = 0; i < count; ++i) {
            new (to + i) T(std::move(from[i]));
            from[i].~T();
        }
    }

    // A few plain values are copied quicker without a loop.
    bool copy_whole(const SmallVector& other) noexcept {
        if (!std::is_arithmetic_v<T> || other.capacity_ != N) return false;
        std::memcpy(local_, other.local_, sizeof local_);
        size_ = other.size_;
        return true;
    }

    void take(SmallVector& other) noexcept {
        if (copy_whole(other)) {
            other.size_ = 0;
            return;
        }
        size_ = std::exchange(other.size_, 0);
        if (other.data_ == other.local()) return relocate(other.data_, data_, size_);
        data_ = std::exchange(other.data_, other.local());
        capacity_ = std::exchange(other.capacity_, N);
    }

    [[gnu::noinline]] void grow() {
        T* larger = static_cast<T*>(::operator new(sizeof(T) * capacity_ * 2));
        relocate(data_, larger, size_);
        if (data_ != local()) ::operator delete(data_);
        data_ = larger;
        capacity_ *= 2;
    }

    T* data_ = local();
    uint32_t size_ = 0, capacity_ = N;
    alignas(T) unsigned char local_[sizeof(T) * N];
};

}  // namespace interop
